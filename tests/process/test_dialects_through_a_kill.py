"""No dialect's client notices that a worker has died."""

import pytest

from bench.servers import SIMULATED
from bench.simulated import answer_to
from tests.support.dialects import (
    anthropic_client,
    blocks_of,
    kinds,
    openai_client,
    response_events,
    said,
)
from tests.support.generate import ABC, all_frames
from tests.support.retries import LONG, TEXT, events, text_of
from tests.support.server import wait_for

TURN = (
    '<think>Hm 雪</think>Wait.<tool_call>{"name": "look", "arguments": {"at": "sky"}}</tool_call>\0'
)
SEAMS = [9, 12, 25, 70]


@pytest.mark.parametrize("seam", SEAMS)
def test_in_any_block_of_a_message(launch, seam):
    server = launch("echo").wait_until_ready()
    asked = {"model": "echo", "messages": [{"role": "user", "content": TURN}], "max_tokens": 2000}
    tools = [{"name": "look", "input_schema": {"type": "object"}}]
    dying = {"thinking": {"type": "enabled", "budget_tokens": 1024}, "cache_salt": f"die at {seam}"}
    with (
        anthropic_client(server) as client,
        client.messages.stream(**asked, tools=tools, extra_body=dying) as stream,
    ):
        reply = stream.get_final_message()
    assert (server.replicas, reply.usage.output_tokens) == ([("ready", 1)], len(TURN.encode()))
    assert blocks_of(reply) == [
        {"type": "thinking", "thinking": "Hm 雪", "signature": "headrace:"},
        {"type": "text", "text": "Wait."},
        {"type": "tool_use", "name": "look", "input": {"at": "sky"}},
    ]


@pytest.mark.parametrize("seam", SEAMS)
def test_in_any_item_of_a_response(launch, seam):
    server = launch("echo").wait_until_ready()
    asked = {
        "input": TURN,
        "tools": [{"type": "function", "name": "look", "parameters": {"type": "object"}}],
    }
    resumed = response_events(server, **asked, cache_salt=f"die at {seam}")
    assert server.replicas == [("ready", 1)]
    untouched = response_events(server, **asked)
    items = [("reasoning", "Hm 雪"), ("message", "Wait."), ("function_call", '{"at": "sky"}')]
    assert (kinds(resumed), said(resumed[-1]["response"])) == (kinds(untouched), items)
    assert resumed[-1]["response"]["usage"] == untouched[-1]["response"]["usage"]


def test_in_a_background_response_that_has_no_client(launch):
    server = launch("m", "--step-seconds", "0.002", engine=SIMULATED).wait_until_ready()
    with openai_client(server) as client:
        responses = client.responses
        begun = responses.create(model="m", input="abc", max_output_tokens=500, background=True)
        assert begun.status == "in_progress"
        wait_for(lambda: responses.retrieve(begun.id).output_text)
        server.worker.kill()
        wait_for(lambda: responses.retrieve(begun.id).status != "in_progress")
        assert responses.retrieve(begun.id).output_text == answer_to("abc", 500)


def test_in_a_stream_of_token_ids(launch):
    server = launch("echo").wait_until_ready()
    frames = all_frames(server, prompt_token_ids=ABC, max_tokens=9, cache_salt="die at 4")
    assert [frame["token_ids"] for frame in frames] == [[token] for token in ABC * 3]
    assert (frames[-1]["text"], server.replicas) == (["abc" * 3], [("ready", 1)])


def test_in_a_stream_that_is_retried_from_any_event(launch):
    server, key = launch("echo").wait_until_ready(), "mine"
    first = events(server, key, LONG, count=5)
    server.worker.kill()
    second = events(server, key, LONG, last=first[-1][0], count=5)
    whole = first + second + events(server, key, LONG, last=second[-1][0])
    assert text_of(whole) == TEXT
    assert events(server, key, LONG) == whole
    assert events(server, key, LONG, last=whole[2][0]) == whole[3:]
    assert events(server, key, LONG, last=whole[-1][0]) == []
