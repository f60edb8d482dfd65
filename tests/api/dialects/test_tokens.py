"""/generate and /abort."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from bench.servers import SIMULATED
from bench.simulated import answer_to
from tests.support.generate import ABC, ENDLESS_IDS, all_frames, generate, held, streaming
from tests.support.server import wait_for


def test_the_budget_is_16_and_ends_with_the_context(launch):
    small = launch("s", "--max-model-len", "40", engine=SIMULATED).wait_until_ready()
    assert generate(small, prompt_token_ids=ABC, prompt_embeds=None)["num_generated_tokens"] == [16]
    assert generate(small, **ENDLESS_IDS)["num_generated_tokens"] == [37]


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
        streaming(server, theirs, **ENDLESS_IDS, trace_id="t"),
        streaming(server, ours, **ENDLESS_IDS, trace_id="other"),
        streaming(server, ours, **ENDLESS_IDS, trace_id="t") as frames,
        ThreadPoolExecutor() as clients,
    ):
        next(frames)
        queued = clients.submit(generate, server, ours, **ENDLESS_IDS, trace_id="t", n=2)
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
