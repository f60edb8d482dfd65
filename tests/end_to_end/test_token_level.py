"""/generate and /abort."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from bench.servers import SIMULATED
from bench.simulated import answer_to
from tests.support.asking import ask_whole
from tests.support.server import wait_for
from tests.support.smollm import CONTEXT, END, KIWI, force

ABC = list(b"abc")
ENDLESS = {"prompt_token_ids": ABC, "max_tokens": 900_000}


def generate(server, headers=None, **body):
    response = server.http.post("/generate", json=body, headers=headers)
    assert response.status_code == 200
    return response.json()


@contextlib.contextmanager
def streaming(server, headers=None, **body):
    def frames(pieces):
        rest = b""
        for piece in pieces:
            *whole, rest = (rest + piece).split(b"\0")
            yield from map(json.loads, whole)
        assert rest == b""

    body = {**body, "stream": True}
    with server.http.stream("POST", "/generate", json=body, headers=headers) as response:
        assert response.status_code == 200
        yield frames(response.iter_bytes())


def all_frames(server, **body):
    with streaming(server, **body) as frames:
        return list(frames)


def held(server, headers=None):
    counts = server.http.get("/status", headers=headers).json()["models"][0]["interactive"]
    return counts["started"] + counts["waiting"]


def test_the_whole_reply_has_an_entry_for_each_choice(server):
    assert generate(server, prompt_token_ids=[11977, 3187], n=2, max_tokens=3, **force(KIWI)) == {
        "code": 0,
        "msg": "success",
        "text": [" kiwi kiwi kiwi"] * 2,
        "token_ids": [[KIWI] * 3] * 2,
        "finish_reason": ["length"] * 2,
        "cumulative_logprob": [0.0] * 2,
        "num_prompt_tokens": [2] * 2,
        "num_generated_tokens": [3] * 2,
    }


def test_a_stream_has_a_frame_for_each_token(server):
    frames = all_frames(server, prompt_token_ids=[11977], max_tokens=3, **force(KIWI))
    assert frames == [
        {
            "code": 0,
            "msg": "success",
            "text": [" kiwi" * count],
            "token_ids": [KIWI],
            "finish_reason": [reason],
            "cumulative_logprob": [0.0],
            "num_prompt_tokens": [1],
            "num_generated_tokens": [count],
        }
        for count, reason in enumerate(["false", "false", "length"], 1)
    ]


def test_choices_of_different_lengths_stream_in_step(server):
    odds = {"allowed_token_ids": [*range(KIWI, KIWI + 4), END], "temperature": 2}
    body = {"prompt_token_ids": [KIWI] * 6, "n": 6, "seed": 1, "logprobs": 1, **odds}
    whole, frames = generate(server, **body), all_frames(server, **body)
    lengths = whole["num_generated_tokens"]
    assert len(set(lengths)) > 1
    assert len(frames) == max(lengths)
    for index, length in enumerate(lengths):
        assert [f["token_ids"][index] for f in frames[:length]] == whole["token_ids"][index]
        reasons = [frame["finish_reason"][index] for frame in frames]
        assert reasons.count("false") == length - 1
    assert frames[-1]["text"] == whole["text"]
    assert frames[-1]["cumulative_logprob"] == pytest.approx(whole["cumulative_logprob"], abs=1e-2)


def test_it_samples_and_scores_as_a_completion_does(server):
    options = {"max_tokens": 6, "temperature": 0, "logprobs": 2, "stop": "\n"}
    reply = generate(server, prompt_token_ids=[11977, 3187], **options)
    choice = ask_whole(server, prompt=[11977, 3187], **options).only
    assert (reply["text"], reply["finish_reason"]) == ([choice.text], [choice.finish_reason])
    total = sum(choice.logprobs["token_logprobs"])
    assert reply["cumulative_logprob"] == pytest.approx([total], abs=1e-3)


def test_embeddings_are_refused_by_name_for_a_text_model(server):
    reply = generate(server, prompt_token_ids=[1], prompt_embeds=[[0.5]])
    assert reply["code"] == 4002
    assert "takes no `prompt_embeds`" in reply["msg"]
    assert generate(server, prompt_token_ids=[1] * CONTEXT)["code"] == 4002


def test_the_budget_is_16_and_ends_with_the_context(launch):
    small = launch("s", "--max-model-len", "40", engine=SIMULATED).wait_until_ready()
    assert generate(small, prompt_token_ids=ABC, prompt_embeds=None)["num_generated_tokens"] == [16]
    assert generate(small, **ENDLESS)["num_generated_tokens"] == [37]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("body", "code", "cause"),
    [
        ({}, 4001, "prompt_token_ids"),
        ({"prompt_token_ids": None, "prompt": "abc"}, 4001, "prompt_token_ids"),
        ({"prompt_token_ids": []}, 4002, "prompt_token_ids"),
        ({"prompt_token_ids": "abc"}, 4002, "prompt_token_ids"),
        ({"prompt_token_ids": [256]}, 4002, "256"),
        ({"prompt_token_ids": ABC, "temperature": -1}, 4002, "temperature"),
        ({"prompt_token_ids": ABC, "temprature": 1}, 4002, "temprature"),
        ({"prompt_token_ids": ABC, "max_tokens": 0}, 4002, "max_tokens"),
        ({"prompt_token_ids": ABC, "min_p": 0.5}, 4002, "min_p"),
        ({"prompt_token_ids": list(b"fault in prepare")}, 500, "engine"),
    ],
)
def test_an_error_is_a_code_in_a_200(echo, body, code, cause, stream):
    reply = generate(echo, **body, stream=stream)
    assert (reply.keys(), reply["code"], reply["text"]) == ({"code", "msg", "text"}, code, "")
    assert cause in reply["msg"]


def test_a_broken_body_and_a_late_failure_have_codes_too(echo):
    assert echo.http.post("/generate", content=b"{").json()["code"] == 4002
    *_, last = all_frames(echo, prompt_token_ids=list(b"give up"))
    assert (last["code"], last["text"]) == (500, "")


def test_a_retry_gets_the_same_frames(echo):
    body = {"prompt_token_ids": list(b"a\n\nb"), "headers": {"idempotency-key": "frames"}}
    assert all_frames(echo, **body) == all_frames(echo, **body)
    assert all_frames(echo, **body)[-1]["text"] == ["a\n\nb" * 4]


def test_abort_stops_the_callers_own_requests_with_that_trace(launch):
    server = launch("s", "--api-key", "ours", "theirs", "--max-num-seqs", "3", engine=SIMULATED)
    server.wait_until_ready()
    ours, theirs = ({"x-api-key": key} for key in ("ours", "theirs"))
    with (
        streaming(server, theirs, **ENDLESS, trace_id="t"),
        streaming(server, ours, **ENDLESS, trace_id="other"),
        streaming(server, ours, **ENDLESS, trace_id="t") as frames,
        ThreadPoolExecutor() as clients,
    ):
        next(frames)
        queued = clients.submit(generate, server, ours, **ENDLESS, trace_id="t", n=2)
        wait_for(lambda: held(server, ours) == 5)
        reply = server.http.get("/abort", params={"trace_id": "t"}, headers=ours).json()
        assert reply == {"code": 0, "msg": "success", "aborted": 2}
        *_, last = frames
        assert (last["code"], last["finish_reason"]) == (0, ["abort"])
        assert last["text"] == [answer_to("abc", *last["num_generated_tokens"])]
        assert queued.result()["finish_reason"] == ["abort"] * 2
        assert held(server, ours) == 2
        assert (
            server.http.post("/abort", json={"trace_id": "t"}, headers=ours).json()["aborted"] == 0
        )
        assert server.http.get("/abort", headers=ours).json()["code"] == 4001
    wait_for(lambda: held(server, ours) == 0)


def test_abort_keeps_the_tokens_so_far_and_reaches_an_unprepared_prompt(launch):
    server = launch("echo").wait_until_ready()
    slow = list(b"slow to prepare" + b"." * 9000)
    with ThreadPoolExecutor() as clients:
        running = clients.submit(generate, server, **ENDLESS, trace_id=7)
        unprepared = clients.submit(generate, server, prompt_token_ids=slow, trace_id=7)
        wait_for(lambda: server.http.get("/status").json()["keys"][0]["generated_tokens"] > 3)
        wait_for(lambda: held(server) == 2)
        assert server.http.post("/abort", json={"trace_id": 7}).json()["aborted"] == 2
    assert running.result()["text"] == [bytes(running.result()["token_ids"][0]).decode()]
    assert running.result()["text"][0].startswith("abca")
    assert (unprepared.result()["token_ids"], unprepared.result()["finish_reason"]) == (
        [[]],
        ["abort"],
    )


def test_a_stream_survives_a_killed_worker(launch):
    server = launch("echo").wait_until_ready()
    frames = all_frames(server, prompt_token_ids=ABC, max_tokens=9, cache_salt="die at 4")
    assert [frame["token_ids"] for frame in frames] == [[token] for token in ABC * 3]
    assert (frames[-1]["text"], server.replicas) == (["abc" * 3], [("ready", 1)])
