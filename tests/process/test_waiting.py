"""What a client sees while its request waits, and when there is no room to."""

import contextlib

import openai
import pytest

from bench.servers import SIMULATED
from tests.support.asking import COMPLETIONS, ask, refusal
from tests.support.readings import load, reading
from tests.support.reloading import in_front
from tests.support.server import wait_for

ENDLESS = {"prompt": "abc", "max_tokens": 900_000}
SHORT = {"prompt": "abc", "max_tokens": 3}


@pytest.fixture
def busy(launch):
    """Starts a server whose one slot is taken until `server.holder` is closed."""
    with contextlib.ExitStack() as stack:

        def start(*flags):
            server = launch("echo", "--max-num-seqs", "1", *flags).wait_until_ready()
            server.holder = stack.enter_context(server.send_raw(COMPLETIONS, ENDLESS))
            wait_for(lambda: load(server) == (1, 0))
            return server

        yield start


@pytest.mark.parametrize("headers", [{}, {"idempotency-key": "k"}], ids=["plain", "keyed"])
def test_a_stream_queued_behind_a_long_job_gets_comments(busy, headers):
    server = busy("--sse-keep-alive-interval", "0.05")
    body = {"messages": [{"role": "user", "content": "abc"}], "max_tokens": 3, "stream": True}
    with server.http.stream("POST", "/v1/chat/completions", json=body, headers=headers) as response:
        lines = response.iter_lines()
        for _ in range(3):
            next(line for line in lines if line == ": keep-alive")
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
        own_key = dict.fromkeys(headers, "another")
        with (
            client,
            client.chat.completions.create(model="echo", **body, extra_headers=own_key) as chunks,
        ):
            for _ in range(5):  # so the SDK's stream has had some too
                next(line for line in lines if line == ": keep-alive")
            server.holder.close()
            assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "abc"
        assert list(filter(None, lines))[-1] == "data: [DONE]"


def test_comments_can_be_turned_off_and_a_deadline_ends_the_wait(busy):
    server = busy("--sse-keep-alive-interval", "0")
    with server.stream(COMPLETIONS, {**SHORT, "queue_timeout": 0.3}) as events:  # only `data:`
        assert [event["error"]["code"] for event in events] == ["queue_timeout"]
    response = server.http.post(COMPLETIONS, json={**SHORT, "queue_timeout": 0.1})
    assert (response.status_code, response.json()["error"]["code"]) == (429, "queue_timeout")
    assert load(server) == (1, 0)


def test_a_deadline_does_not_cut_an_answer_that_has_begun(echo):
    assert len(ask(echo, prompt="abc", max_tokens=1500, queue_timeout=1).only.text) == 1500


@pytest.mark.parametrize(
    ("flag", "limit"), [("--max-num-queued-reqs", "5"), ("--max-num-queued-tokens", "15")]
)
def test_a_full_queue_refuses_bulk_work_first_and_keeps_what_it_took(busy, flag, limit):
    server, flex = busy(flag, limit), {**SHORT, "service_tier": "flex"}
    with contextlib.ExitStack() as stack:
        waiting = [stack.enter_context(server.stream(COMPLETIONS, flex)) for _ in range(4)]
        assert refusal(server, 429, **flex)["code"] == "queue_full"
        waiting.append(stack.enter_context(server.stream(COMPLETIONS, SHORT)))
        response = server.http.post(COMPLETIONS, json=SHORT)
        assert (response.status_code, response.headers["retry-after"]) == (429, "1")
        reason = flag[2:].replace("-", "_")
        assert reading(server, "vllm:admission_rejections_total", reason=reason) == 3
        assert reading(server, "headrace_queue_depth", class_="bulk") == 4
        server.holder.close()
        for *chunks, _ in waiting:
            assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == "abc"


@pytest.mark.parametrize(("asked", "given"), [("flex", "flex"), ("auto", "default"), (None, None)])
def test_the_answer_says_its_tier(echo, asked, given):
    reply = echo.http.post(COMPLETIONS, json={**SHORT, "service_tier": asked, "priority": -3})
    assert reply.json().get("service_tier") == given


PATIENT = """
from gateway.scheduler import conversations, router
conversations.SHORTEST_HOLD_SECONDS = conversations.LONGEST_HOLD_SECONDS = 600
router.MEMORY_WAIT_SECONDS = 600, 600
"""


@pytest.mark.parametrize(
    ("headers", "fields"), [({"x-session-id": "a"}, {}), ({}, {"prompt_cache_key": "a"})]
)
def test_a_conversation_passes_a_prompt_that_waits_for_memory(launch, tmp_path, headers, fields):
    flags = ["--cache-tokens", "2000", "--prefill-tokens-per-second", "2000"]
    server = launch("simulated", *flags, engine=SIMULATED, **in_front(PATIENT, tmp_path))
    server.wait_until_ready()

    def cached_tokens(prompt):
        body = {"prompt": prompt, "max_tokens": 1, "queue_timeout": 60, **fields}
        usage = server.http.post(COMPLETIONS, json=body, headers=headers).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert cached_tokens("a" * 1000) == 0
    with server.send_raw(COMPLETIONS, {"prompt": list(b"b" * 1500), "max_tokens": 1}):
        wait_for(lambda: load(server) == (0, 1))
        assert cached_tokens("a" * 1100) == 992
        assert cached_tokens("rewritten" * 130) == 0
        assert load(server)[1] == 1
