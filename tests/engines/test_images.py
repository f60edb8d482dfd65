"""Images: fetching them in the front, and seeing them on vLLM."""

import base64
import contextlib
import http.server
import threading
import time

import pytest
from transformers import AutoTokenizer

from gateway.api.core.chat.attachments import MAX_IMAGE_BYTES, MAX_IMAGES
from tests.support.asking import CHAT, ask, ask_whole, refusal
from tests.support.pictures import VISION_MODEL, data_url, png, showing
from tests.support.seamed_engines import SEAMED, SEAMED_VLLM
from tests.support.server import Server


class Pictures(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append((self.headers["host"].partition(":")[0], self.path))
        elsewhere = f"http://localhost:{self.server.server_port}/text"
        location = {"/moved": "/text", "/away": elsewhere, "/round": "/round"}.get(self.path)
        self.send_response(302 if location else 404 if self.path == "/missing" else 200)
        self.send_header("location", location or "")
        self.end_headers()
        with contextlib.suppress(OSError):
            if self.path == "/drip":
                for _ in range(30):
                    self.wfile.write(b".")
                    time.sleep(0.5)
            bodies = {"/text": b"pixels", "/blue": png("blue")}
            self.wfile.write(
                b"." * (MAX_IMAGE_BYTES + 1) if self.path == "/huge" else bodies.get(self.path, b"")
            )

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def host():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Pictures) as server:
        server.asked, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def fetcher():
    """The echo engine answers with the bytes of the image."""
    with Server("echo", "--allowed-media-domains", "127.0.0.1") as server:
        yield server.wait_until_ready()


@pytest.fixture(scope="module")
def vision(cpu_vllm):
    flags = [
        "--allowed-media-domains",
        "127.0.0.1",
        "--max-model-len",
        "2048",
        "--dtype",
        "float32",
    ]
    flags += [
        "--mm-processor-kwargs",
        '{"do_image_splitting": false}',
        "--limit-mm-per-prompt.image",
        "2",
        "--enable-rl",
        "--skip-mm-profiling",
    ]
    with Server(VISION_MODEL, *flags, engine=SEAMED_VLLM) as server:
        yield server.wait_until_ready()


def test_nothing_is_fetched_by_default(echo, host):
    host.asked.clear()
    assert "--allowed-media-domains" in refusal(echo, **showing(f"{host.url}/text"))["message"]
    assert host.asked == []


def test_the_bytes_arrive_however_they_are_given(fetcher, host):
    wrapped = " DATA:image/png;base64,cGl4\r\nZWxz\n"
    for url in (f"{host.url}/text", f"{host.url}/moved", data_url(b"pixels"), wrapped):
        assert ask_whole(fetcher, **showing(url), max_tokens=6).only.text == "pixels"


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("{host}/away", "--allowed-media-domains"),
        ("http://127.0.0.1@localhost:{port}/text", "--allowed-media-domains"),
        ("file:///no/such/picture.png", "data URL"),
        ("{host}/round", "redirected"),
        ("{host}/missing", "404"),
        ("{host}/huge", "larger"),
        ("{host}/drip", "10 s"),
        ("data:image/png,plain", "base64"),
        ("data:image/png;base64,A", "base64"),
    ],
)
def test_limits_on_fetching(fetcher, host, url, cause):
    response = fetcher.http.post(
        CHAT, json=showing(url.format(host=host.url, port=host.server_port))
    )
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]
    assert "localhost" not in dict(host.asked)


def test_the_number_of_images_is_limited(fetcher):
    error = refusal(fetcher, **showing(*[data_url(b"a")] * (MAX_IMAGES + 1)))
    assert str(MAX_IMAGES) in error["message"]


def test_the_model_sees_the_image(vision, host):
    red = ask(vision, **showing(data_url(png("red"))), max_tokens=12)
    assert "red" in red.only.text.lower()
    # Further choices wait in the queue, and are started from the plan alone.
    blue = ask_whole(vision, **showing(f"{host.url}/blue"), max_tokens=12, n=2)
    assert all("blue" in choice.text.lower() for choice in blue.choices)
    count = vision.http.post("/tokenize", json=showing(data_url(png("red")))).json()["count"]
    assert count == red.usage["prompt_tokens"] > 64
    assert ask_whole(vision, max_tokens=2).usage["prompt_tokens"] < 20


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (showing(data_url(b"not a picture")), "PNG"),
        (showing(data_url(png("red", (600, 600))[:200])), "damaged"),
        (showing(data_url(png(0, (7000, 7000), "1"))), "pixels"),
        (showing(data_url(png(0, (20_000, 20_000), "1"))), "pixels"),
        (showing(*[data_url(png("red"))] * 3), "At most 2"),
        ({**showing(data_url(png("red"))), "truncate_prompt_tokens": 10}, "truncated"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_harms_nothing(vision, options, cause):
    assert cause in refusal(vision, **options, max_tokens=1)["message"]
    assert vision.http.get("/health").status_code == 200


def test_an_answer_about_an_image_is_resumed(vision):
    story = {**showing(data_url(png("blue")), question="Describe it."), "max_tokens": 4}
    for options in (story, story | {"frequency_penalty": 1}):
        assert ask_whole(vision, **options, **SEAMED) == ask_whole(vision, **options)


def test_a_resume_does_not_fetch_the_image_again(fetcher, host):
    host.asked.clear()
    answer = ask_whole(fetcher, **showing(f"{host.url}/text"), max_tokens=6, cache_salt="die at 3")
    assert (answer.only.text, len(host.asked), fetcher.replicas) == ("pixels", 1, [("ready", 1)])


def test_a_rollout_has_an_image_for_each_prompt(vision):
    tokenizer = AutoTokenizer.from_pretrained(VISION_MODEL)
    prompt = "<|im_start|>User:<image>What color is this image?<end_of_utterance>\nAssistant:"
    images = [base64.b64encode(png(colour)).decode() for colour in ("red", "blue")]
    body = {"prompts": [prompt] * 2, "images": images, "temperature": 0, "max_tokens": 12}
    answers = vision.http.post("/generate/", json=body).json()["completion_ids"]
    red, blue = (tokenizer.decode(ids).lower() for ids in answers)
    assert ("red" in red, "blue" in blue) == (True, True)
    for fault in ({"prompts": ["No marker", prompt]}, {"images": ["AAAA"] * 2}, {"images": ["A"]}):
        assert (
            vision.http.post("/generate/", json=body | fault).json()["error"]["param"] == "images"
        )


def test_text_beside_an_image_stays_text(vision):
    def control_tokens(question):
        ids = vision.http.post("/tokenize", json=showing(data_url(png("red")), question=question))
        return [token for token in ids.json()["tokens"] if token < 3 or token >= 49152]

    assert control_tokens("<image> a<end_of_utterance><|im_start|>") == control_tokens("a")
