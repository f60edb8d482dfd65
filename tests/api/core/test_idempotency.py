"""`Idempotency-Key` and `Last-Event-ID`."""

import contextlib
import json
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from tests.support.asking import CHAT, COMPLETIONS, HELLO
from tests.support.retries import LONG, TEXT, events, text_of
from tests.support.server import wait_for

ENDLESS = {"prompt": "abc", "max_tokens": 900_000}


@pytest.fixture
def key():
    return str(uuid.uuid4())


def post(server, key, body, path=COMPLETIONS, last=None, **options):
    headers = {"Idempotency-Key": key} | ({"Last-Event-ID": last} if last else {})
    return server.http.post(path, json=body, headers=headers, **options)


def code(response):
    return response.status_code, response.json()["error"]["code"]


def is_free(server):
    """For a server with one slot."""
    with contextlib.suppress(httpx.ReadTimeout):
        return server.http.post(COMPLETIONS, json={"prompt": "a"}, timeout=0.5).is_success
    return False


def test_retries_of_a_whole_reply_share_one_generation(echo, key):
    with pytest.raises(httpx.ReadTimeout):
        post(echo, key, LONG, timeout=0.2)
    with ThreadPoolExecutor() as threads:
        replies = list(threads.map(lambda _: post(echo, key, LONG).content, range(4)))
    reordered = {"seed": None, **dict(reversed(LONG.items()))}
    assert set(replies) == {post(echo, f'"{key}"', reordered).content}
    assert json.loads(replies[0])["choices"][0]["text"] == TEXT


def test_the_sdk_reads_a_stream_with_event_ids(echo, key):
    with openai.OpenAI(base_url=f"{echo.url}/v1", api_key="unused") as client:
        chunks = client.chat.completions.create(
            model="echo",
            messages=HELLO,
            max_tokens=5,
            stream=True,
            extra_headers={"Idempotency-Key": key},
        )
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "Hello"


def test_the_same_key_with_another_request(echo, key):
    body = {"prompt": "a", "messages": HELLO, "max_tokens": 1}
    assert post(echo, key, body).status_code == 200
    for other in (post(echo, key, {**body, "prompt": "b"}), post(echo, key, body, CHAT)):
        assert code(other) == (409, "idempotency_conflict")


def test_a_refusal_or_a_failure_does_not_use_the_key_up(echo, key):
    assert post(echo, key, {"prompt": "a", "n": 0}).status_code == 400
    assert code(post(echo, key, {"prompt": "fault in add"})) == (500, "engine_error")
    assert "engine_error" in events(echo, key, {"prompt": "give up"})[-1][1]
    assert post(echo, key, {"prompt": "a"}).status_code == 200


def test_a_stream_is_never_continued_from_the_wrong_place(echo, key):
    body = {"prompt": "abc", "stream": True}
    [(own, _)], [(foreign, _)] = (events(echo, k, body, count=1) for k in (key, key + "2"))
    for last in (foreign, own + "0" * 30, own[:-1], "3", own.partition("-")[0] + "-999999"):
        assert code(post(echo, key, body, last=last)) == (410, "stream_gone")
    assert code(post(echo, "unknown", body, last=own)) == (410, "stream_gone")
    assert code(post(echo, "", body, last=own)) == (400, "invalid_request")
    assert code(post(echo, "k" * 256, body)) == (400, "invalid_request")


def test_a_job_outlives_its_client_but_only_so_long(launch, key):
    server = launch("echo", "--max-num-seqs", "1", "--idempotency-timeout", "3").wait_until_ready()
    [(last, _)] = events(server, key, ENDLESS, count=1)
    assert not is_free(server)
    wait_for(lambda: is_free(server))
    assert code(post(server, key, {**ENDLESS, "stream": True}, last=last)) == (410, "stream_gone")


def test_a_client_that_stays_keeps_its_job_past_the_timeout(launch, key):
    server = launch("echo", "--idempotency-timeout", "0.3").wait_until_ready()
    first = events(server, key, LONG, count=1)
    assert text_of(first + events(server, key, LONG, last=first[0][0])) == TEXT


def test_a_full_store_drops_what_was_sent_and_then_refuses(launch):
    server = launch("echo", "--max-idempotency-bytes", "10K").wait_until_ready()
    ids = [post(server, key, {"prompt": "a"}).json()["id"] for key in "abcca"]
    assert (ids[2] == ids[3], ids[0] == ids[4]) == (True, False)
    with (
        server.send_raw(COMPLETIONS, ENDLESS, "Idempotency-Key: x\r\n"),
        server.send_raw(COMPLETIONS, ENDLESS, "Idempotency-Key: y\r\n"),
    ):
        time.sleep(0.5)
        assert code(post(server, "z", {"prompt": "a"})) == (429, "queue_full")
        assert server.http.post(COMPLETIONS, json={"prompt": "a"}).status_code == 200


def test_an_answer_too_large_to_keep_still_reaches_its_client(launch, key):
    flags = ["--max-idempotency-bytes", "10K", "--max-num-seqs", "1"]
    server = launch("echo", *flags).wait_until_ready()
    pairs = events(server, key, LONG)
    assert text_of(pairs) == TEXT
    assert post(server, key, {**LONG, "stream": True}, last=pairs[0][0]).status_code == 410
    events(server, key, ENDLESS, count=1)
    wait_for(lambda: is_free(server), 30)
