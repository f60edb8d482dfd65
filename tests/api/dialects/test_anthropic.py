"""POST /v1/messages. The echo engine repeats the last message, and finds calls in it."""

import anthropic
import pytest

from bench.servers import SIMULATED
from bench.simulated import answer_to
from tests.support.batches import Batches
from tests.support.dialects import (
    MESSAGES,
    anthropic_client,
    blocks_of,
    kinds,
    message,
    message_events,
)
from tests.support.in_process import InProcessServer

TOOLS = [{"name": "look", "input_schema": {"type": "object"}}]
THINKING = {"type": "enabled", "budget_tokens": 1024}
TURN = (
    '<think>Hm 雪</think>Wait.<tool_call>{"name": "look", "arguments": {"at": "sky"}}</tool_call>\0'
)
BLOCKS = [
    {"type": "thinking", "thinking": "Hm 雪", "signature": "headrace:"},
    {"type": "text", "text": "Wait."},
    {"type": "tool_use", "name": "look", "input": {"at": "sky"}},
]


def user(*content):
    return {"role": "user", "content": list(content)}


def text(words, **more):
    return {"type": "text", "text": words, **more}


@pytest.fixture(scope="module")
def simulated():
    with InProcessServer(
        "m", "--step-seconds=0", "--max-model-len=200", engine=SIMULATED
    ) as server:
        yield server.wait_until_ready()


def test_the_events_of_thinking_text_and_a_call_come_in_order(echo):
    options = {"max_tokens": 999, "tools": TOOLS, "thinking": THINKING}
    events = message_events(echo, messages=[user(text(TURN))], **options)
    block = ["content_block_start", "content_block_delta", "content_block_stop"]
    assert kinds(events) == ["message_start", *block * 3, "message_delta", "message_stop"]
    deltas = [event["delta"] for event in events if event["type"] == "content_block_delta"]
    assert kinds(deltas) == ["thinking_delta", "signature_delta", "text_delta", "input_json_delta"]
    assert events[0]["message"]["usage"]["input_tokens"] == len(TURN.encode())
    reply = message(echo, TURN, **options)
    assert (blocks_of(reply), reply.stop_reason) == (BLOCKS, "tool_use")


def test_thinking_is_shown_only_when_asked_for(echo):
    assert blocks_of(message(echo, TURN, 999, tools=TOOLS)) == BLOCKS[1:]
    omitted = {"type": "adaptive", "display": "omitted"}
    block = message(echo, TURN, 999, tools=TOOLS, thinking=omitted).content[0]
    assert (block.thinking, block.signature) == ("", "headrace:SG0g6Zuq")


def test_each_stop_reason(echo, simulated):
    def ending(server, *asked, **options):
        reply = message(server, *asked, **options)
        return reply.content[0].text, reply.stop_reason, reply.stop_sequence

    assert ending(echo, "abc\0", 9) == ("abc", "end_turn", None)
    assert ending(echo, "abc", 4) == ("abca", "max_tokens", None)
    assert ending(echo, "abc", 9, stop_sequences=["x", "ca"]) == ("ab", "stop_sequence", "ca")
    assert ending(simulated, "a", 999) == (
        answer_to("a", 199),
        "model_context_window_exceeded",
        None,
    )


def test_a_call_that_is_cut_off_says_so(echo):
    body = {"messages": [user(text(TURN))], "tools": TOOLS, "max_tokens": TURN.index("sky") + 3}
    reply = echo.http.post(MESSAGES, json=body).json()
    assert reply["content"][-1]["input"] == {"INVALID_JSON": '{"at": "s'}
    assert reply["stop_reason"] == "max_tokens"


def test_what_agents_send_reaches_the_prompt_in_order(simulated):
    cached = {"cache_control": {"type": "ephemeral"}}
    system = [
        text("x-anthropic-billing-header: cc_version=1"),
        text("first"),
        text("rules", **cached),
    ]
    notes = {
        "type": "document",
        "source": {"type": "text", "media_type": "text/plain", "data": "two"},
    }
    messages = [
        user(text("one"), notes),
        {"role": "system", "content": "three"},
        {
            "role": "assistant",
            "content": [{"type": "redacted_thinking", "data": "x"}, text("four")],
        },
        user(text("five", **cached)),
    ]
    extras = {
        "tools": [{"type": "web_search_20250305", "name": "web_search"}],
        "metadata": {"user_id": '{"device_id": "' + "a" * 600 + '"}'},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "high"},
    }
    prompt = "first\n\nrules\none\ntwo\nthree\nfour\nfive"
    reply = message(simulated, messages, 9, system=system, **extras)
    assert reply.content[0].text == answer_to(prompt, 9)
    body = {"system": system, "messages": messages, **extras}
    counted = simulated.http.post(f"{MESSAGES}/count_tokens?beta=true", json=body)
    assert counted.json() == {"input_tokens": len(prompt)}


def test_cached_tokens_are_counted_apart(simulated):
    message(simulated, "b" * 40, 1)
    usage = message(simulated, "b" * 40, 1).usage
    assert (usage.input_tokens, usage.cache_read_input_tokens) == (8, 32)


def test_an_image_reaches_the_engine(echo):
    source = {"type": "base64", "media_type": "image/png", "data": "cGl4ZWxz"}
    image = {"type": "image", "source": source}
    call = {"role": "assistant", "content": [{**BLOCKS[2], "id": "c"}]}
    result = {"type": "tool_result", "tool_use_id": "c", "content": [image]}
    for messages in ([user(image)], [user(text("Look")), call, user(result)]):
        assert message(echo, messages, 6).content[0].text == "pixels"


@pytest.mark.parametrize(
    ("fields", "status", "kind", "words"),
    [
        ({"messages": []}, 400, "invalid_request_error", "messages"),
        ({"messages": [user(text("a" * 201))]}, 400, "invalid_request_error", "prompt is too long"),
        (
            {"messages": [user({"type": "tool_result"})]},
            400,
            "invalid_request_error",
            "tool_use_id",
        ),
        (
            {"messages": [user({"type": "document", "source": {"type": "base64", "data": ""}})]},
            *(400, "invalid_request_error", "'document' blocks"),
        ),
        ({"mcp_servers": [{"type": "url"}]}, 400, "invalid_request_error", "mcp_servers"),
        ({"max_tokens": "many"}, 400, "invalid_request_error", "max_tokens"),
        ({"model": "other"}, 404, "not_found_error", "other"),
    ],
)
def test_a_refusal_has_anthropics_shape(simulated, fields, status, kind, words):
    for stream in (False, True):
        body = {"messages": [user(text("a"))], "max_tokens": 1, "stream": stream, **fields}
        reply = simulated.http.post(MESSAGES, json=body)
        error = reply.json()["error"]
        assert (reply.status_code, reply.json()["type"], error["type"]) == (status, "error", kind)
        assert words in error["message"]
        assert reply.json()["request_id"] == reply.headers["x-request-id"]


def test_a_failure_in_mid_stream_is_an_error_event(echo):
    asked = {"model": "echo", "messages": [user(text("give up"))], "max_tokens": 9, "stream": True}
    with anthropic_client(echo) as client, pytest.raises(anthropic.APIStatusError) as failure:
        list(client.messages.create(**asked))
    assert failure.value.body["error"]["type"] == "api_error"


def test_the_key_comes_as_x_api_key(launch):
    server = launch("m", "--api-key", "right", engine=SIMULATED).wait_until_ready()
    asked = {"model": "m", "messages": [user(text("abc"))], "max_tokens": 3}
    with anthropic_client(server, "right") as client:
        assert client.messages.create(**asked).content[0].text == answer_to("abc", 3)
    with (
        anthropic_client(server, "wrong") as client,
        pytest.raises(anthropic.AuthenticationError) as refusal,
    ):
        client.messages.create(**asked)
    assert refusal.value.body["error"]["type"] == "authentication_error"


def test_a_silent_stream_gets_pings(launch):
    server = launch("echo", "--sse-keep-alive-interval", "0.05").wait_until_ready()
    body = {"messages": [user(text("never scheduled"))], "max_tokens": 9}
    with server.named_events(MESSAGES, body) as events:
        assert [next(events)["type"] for _ in range(3)] == ["message_start", "ping", "ping"]


def test_a_batch_runs_messages(echo):
    body = {"messages": [user(text("abc"))], "max_tokens": 3}
    batches = Batches(echo)
    batch = batches.run(
        [{"custom_id": "a", "method": "POST", "url": MESSAGES, "body": body}], endpoint=MESSAGES
    )
    [result] = batches.lines(batch.output_file_id)
    assert result["response"]["body"]["content"] == [text("abc")]


@pytest.mark.parametrize("arguments", ['{"at": sky}', "[1]"])
def test_arguments_that_are_no_object_reach_the_tool_as_text(echo, arguments):
    call = f'<tool_call>{{"name": "look", "arguments": {arguments}}}</tool_call>\0'
    assert message(echo, call, 999, tools=TOOLS).content[0].input == {"INVALID_JSON": arguments}


def test_a_tools_input_is_streamed_as_it_comes_and_one_that_is_cut_off_is_taken_back(echo):
    call = '<tool_call>{"name": "look", "arguments": {"at": "sky", "for": "a long, long time'
    asked = {"model": "echo", "messages": [user(text(call))], "max_tokens": len(call)}
    with anthropic_client(echo) as client, client.messages.stream(**asked, tools=TOOLS) as stream:
        pieces = [event.partial_json for event in stream if event.type == "input_json"]
        [block] = stream.get_final_message().content
    arguments = call[call.index('{"at"') :]
    assert "".join(pieces[:-1]) == arguments
    assert block.input == {"at": None, "for": None, "INVALID_JSON": arguments}


def test_search_results_do_not_nest(echo):
    block = text("a")
    for _ in range(400):
        block = {"type": "search_result", "source": "s", "content": [block]}
    reply = echo.http.post(MESSAGES, json={"messages": [user(block)], "max_tokens": 1})
    assert reply.status_code == 400
