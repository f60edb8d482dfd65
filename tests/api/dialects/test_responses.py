"""POST /v1/responses. The echo engine repeats the last message, and finds calls in it."""

import json

import pytest

from bench.servers import SIMULATED
from bench.simulated import answer_to
from tests.support.batches import Batches
from tests.support.dialects import (
    RESPONSES,
    kinds,
    openai_client,
    respond,
    response_events,
    said,
)

TOOL = {"type": "function", "name": "look", "parameters": {"type": "object"}}
END = "\0"


def calling(name, arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


TURN = f"<think>Hm 雪</think>Wait.{calling('look', {'at': 'sky'})}{END}"
ITEMS = [("reasoning", "Hm 雪"), ("message", "Wait."), ("function_call", '{"at": "sky"}')]


def test_the_events_of_reasoning_text_and_a_call_come_in_order(echo):
    events = response_events(echo, input=TURN, tools=[TOOL])
    opening, closing = (
        ["output_item.added", "content_part.added"],
        ["content_part.done", "output_item.done"],
    )
    assert [kind.removeprefix("response.") for kind in kinds(events)] == [
        *("created", "in_progress"),
        *(*opening, "reasoning_text.delta", "reasoning_text.done", *closing),
        *(*opening, "output_text.delta", "output_text.done", *closing),
        *("output_item.added", "function_call_arguments.delta", "function_call_arguments.done"),
        *("output_item.done", "completed"),
    ]
    assert said(events[-1]["response"]) == said(respond(echo, input=TURN, tools=[TOOL])) == ITEMS


def test_the_token_limit_leaves_a_response_incomplete(echo):
    response = respond(echo, input="abc", max_output_tokens=4)
    assert (said(response), response["status"]) == ([("message", "abca")], "incomplete")
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}
    assert response["output"][0]["status"] == "incomplete"
    assert [response["usage"][f"{kind}_tokens"] for kind in ("input", "output")] == [3, 4]


def test_a_custom_tool_and_one_in_a_namespace_keep_their_kinds(echo):
    tools = [
        {"type": "custom", "name": "patch"},
        {"type": "namespace", "name": "sky", "description": "", "tools": [TOOL]},
    ]
    text = calling("patch", {"input": "a\nb"}) + calling("sky__look", {}) + END
    custom, nested = respond(echo, input=text, tools=tools)["output"]
    assert (custom["type"], custom["name"], custom["input"]) == (
        "custom_tool_call",
        "patch",
        "a\nb",
    )
    assert (nested["type"], nested["namespace"], nested["name"]) == ("function_call", "sky", "look")


def test_what_agents_send_reaches_the_prompt_in_order(launch):
    server = launch("simulated", "--step-seconds", "0", engine=SIMULATED).wait_until_ready()
    items = [
        {"role": "developer", "content": [{"type": "input_text", "text": "rules"}]},
        {"type": "message", "role": "user", "content": "one"},
        {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "gAAA"},
        {"type": "web_search_call", "id": "ws_1", "status": "completed"},
        {
            "type": "message",
            "role": "assistant",
            "content": [{"type": "output_text", "text": "two"}],
        },
        {"role": "developer", "content": "three"},
    ]
    extras = {
        "tools": [{"type": "web_search"}],
        "include": ["reasoning.encrypted_content"],
        "reasoning": {"summary": "auto"},
        "text": {"verbosity": "low"},
        "prompt_cache_key": "a",
        "client_metadata": {"a": "b"},
        "previous_response_id": None,
    }
    response = respond(server, instructions="first", input=items, max_output_tokens=9, **extras)
    assert said(response) == [("message", answer_to("first\n\nrules\none\ntwo\nthree", 9))]
    assert response["tools"] == []


def test_an_image_reaches_the_engine(echo):
    image = {"type": "input_image", "image_url": "data:image/png;base64,cGl4ZWxz"}
    call = {"type": "function_call", "call_id": "c", "name": "look", "arguments": "{}"}
    result = {"type": "function_call_output", "call_id": "c", "output": [image]}
    for items in ([{"role": "user", "content": [image]}], [call, result]):
        assert said(respond(echo, input=items, max_output_tokens=6)) == [("message", "pixels")]


def test_a_failure_in_mid_stream_ends_it_as_failed(echo):
    with openai_client(echo) as client:
        *_, last = client.responses.create(model="echo", input="give up", stream=True)
        assert (last.type, last.response.error.code) == ("response.failed", "server_error")
        assert client.responses.retrieve(last.response.id).status == "failed"


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": []}, "input"),
        ({"input": None, "messages": [{"role": "user", "content": "a"}]}, "input"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input"),
        ({"input": [{"type": "function_call_output", "output": "a"}]}, "input"),
        ({"input": [{"type": "compaction"}]}, "input"),
        ({"tools": [{"type": "function", "function": {"name": "look"}}]}, "tools"),
        ({"tools": [TOOL], "tool_choice": {"type": "function", "name": "x"}}, "tool_choice"),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"text": {"format": {"type": "json_schema", "schema": 1}}}, "text"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"truncation": "middle"}, "truncation"),
        ({"include": ["message.output_text.logprobs"]}, "top_logprobs"),
        ({"background": True, "store": False}, "background"),
        ({"n": 2}, "n"),
    ],
)
def test_a_refusal_names_the_clients_own_field(echo, fields, param):
    for stream in (False, True):
        reply = echo.http.post(RESPONSES, json={"input": END, "stream": stream, **fields})
        error = reply.json()["error"]
        assert (reply.status_code, error["param"]) == (400, param)
        assert param in error["message"]


def test_a_batch_runs_responses_and_stores_none(echo):
    bodies = [{"input": "abc", "max_output_tokens": 3}, {"input": END, "background": True}]
    rows = [
        {"custom_id": str(n), "method": "POST", "url": RESPONSES, "body": body}
        for n, body in enumerate(bodies)
    ]
    batches = Batches(echo)
    batch = batches.run(rows, endpoint=RESPONSES)
    [answered], [refused] = map(batches.lines, (batch.output_file_id, batch.error_file_id))
    response = answered["response"]["body"]
    assert (said(response), response["store"]) == ([("message", "abc")], False)
    assert refused["response"]["body"]["error"]["param"] == "background"
    assert echo.http.get(f"{RESPONSES}/{response['id']}").status_code == 404


def test_past_calls_of_hosted_tools_are_skipped_whatever_their_shape(echo):
    items = [
        {"type": "mcp_list_tools", "tools": [{"name": "a b", "input_schema": {}}]},
        {"type": "shell_call_output", "output": [{"stdout": "", "outcome": {"type": "exit"}}]},
        {"role": "user", "content": "abc\0"},
    ]
    assert said(respond(echo, input=items)) == [("message", "abc")]
