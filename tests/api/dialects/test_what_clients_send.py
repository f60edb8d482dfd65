"""Values and parts that the SDKs and vLLM's clients may send. The echo engine shows its prompt."""

import base64
import gzip
import json

import pytest

from tests.support.asking import CHAT, COMPLETIONS, HELLO, ask
from tests.support.batches import Batches, row, text_of
from tests.support.dialects import MESSAGES, RESPONSES, message, openai_client

BREAKS = "a\u2028b\u2029c\x85"
NOTES = "data:text/plain;base64," + base64.b64encode("\ufeffSnow 雪".encode()).decode()
PDF = "data:application/pdf;base64," + base64.b64encode(b"%PDF-1.7").decode()
CALL = '<tool_call>{"name": "f", "arguments": {"input": "ls"}}</tool_call>'
LEFT_OUT = "was left out"


def repeating(text):
    return {"messages": [{"role": "user", "content": text}], "max_tokens": len(text.encode())}


def echoed(server, path, **body):
    reply = server.http.post(path, json={"max_tokens": 300, **body})
    assert reply.status_code == 200, reply.text
    return json.dumps(reply.json(), ensure_ascii=False)


@pytest.mark.parametrize("path", [CHAT, "/v1/files"])
@pytest.mark.parametrize("coding", ["gzip", "zstd"])
def test_a_compressed_body_is_refused_by_its_coding(echo, path, coding):
    headers = {"content-encoding": coding, "content-type": "multipart/form-data; boundary=a"}
    reply = echo.http.post(path, content=gzip.compress(b"{}"), headers=headers)
    assert (reply.status_code, reply.headers["accept-encoding"]) == (415, "identity")
    assert coding in reply.json()["error"]["message"]


@pytest.mark.parametrize("retriable", [False, True])
@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, RESPONSES, MESSAGES, "/generate"])
def test_no_stream_has_a_raw_line_break_in_its_text(echo, path, retriable):
    body = {
        COMPLETIONS: {"prompt": BREAKS},
        RESPONSES: {"input": BREAKS, "instructions": BREAKS},
        "/generate": {"prompt_token_ids": list(BREAKS.encode())},
    }.get(path, repeating(BREAKS))
    headers = {"idempotency-key": f"breaks {path}"} if retriable else {}
    reply = echo.http.post(path, json=body | {"stream": True, "max_tokens": 11}, headers=headers)
    assert not set(BREAKS[1::2]) & set(reply.text)
    assert all(escape in reply.text for escape in (r"\u2028", r"\u2029", r"\u0085"))


def test_nor_does_a_result_file(echo):
    batches = Batches(echo)
    batch = batches.run([row(BREAKS, 11, prompt=BREAKS)])
    [line] = batches.sdk.files.content(batch.output_file_id).text.splitlines()
    assert (json.loads(line)["custom_id"], text_of(json.loads(line))) == (BREAKS, BREAKS)


def in_each_dialect(url):
    source = {"type": "base64", "media_type": "text/plain", "data": url.partition(",")[2]}
    return {
        CHAT: {"type": "file", "file": {"filename": "n.txt", "file_data": url}},
        RESPONSES: {"type": "input_file", "filename": "n.txt", "file_data": url},
        MESSAGES: {"type": "document", "title": "n.txt", "source": source},
    }


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_a_text_file_is_read_and_another_is_refused_or_left_out_of_a_result(echo, path):
    field, pdf = "input" if path == RESPONSES else "messages", in_each_dialect(PDF)[path]
    turn = {"role": "user", "content": [in_each_dialect(NOTES)[path]]}
    assert r"n.txt\nSnow 雪" in echoed(echo, path, **{field: [turn]})
    assert echo.http.post(path, json={field: [turn | {"content": [pdf]}]}).status_code == 400
    result = {
        CHAT: {"role": "tool", "content": [pdf]},
        RESPONSES: {"type": "function_call_output", "call_id": "c", "output": [pdf]},
        MESSAGES: turn
        | {"content": [{"type": "tool_result", "tool_use_id": "c", "content": [pdf]}]},
    }[path]
    assert LEFT_OUT in echoed(echo, path, **{field: [result]})


@pytest.mark.parametrize(
    ("path", "body", "shown"),
    [
        (CHAT, {"service_tier": "fast", "top_p": 0, "mm_payload": "none"}, "Hello"),
        (CHAT, {"return_prompt_text": True}, '"prompt_text": "Hello"'),
        (
            CHAT,
            {
                "messages": [
                    {
                        "role": "user",
                        "content": [{"text": "a"}, {"type": "thinking", "thinking": "b"}],
                    }
                ]
            },
            "abab",
        ),
        (RESPONSES, {"input": [{"type": "current_time_reminder", "current_time": "noon"}]}, "noon"),
        (
            RESPONSES,
            {"input": [{"type": "program"}, {"type": "reasoning_deadline"}, *HELLO]},
            "Hello",
        ),
        (
            MESSAGES,
            {
                "messages": [
                    {
                        "role": "user",
                        "content": [
                            {"type": "fallback"},
                            {"type": "compaction", "content": "Gist"},
                        ],
                    }
                ]
            },
            "Gist",
        ),
    ],
)
def test_further_values_and_parts(echo, path, body, shown):
    assert shown in echoed(echo, path, **({"messages": HELLO} if path == CHAT else {}) | body)


@pytest.mark.parametrize("stream", [False, True])
def test_the_old_functions_get_a_function_call(echo, stream):
    options = {"model": "echo", "functions": [{"name": "f"}], "stream": stream, **repeating(CALL)}
    reply = openai_client(echo).chat.completions.create(**options, stop=["\n"])
    choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
    calls = [(choice.delta if stream else choice.message).function_call for choice in choices]
    assert "".join(call.name or "" for call in calls if call) == "f"
    assert "".join(call.arguments for call in calls if call) == '{"input": "ls"}'
    ended = echo.http.post(
        CHAT, json=options | {"stream": False, **repeating(f"{CALL}\n"), "stop": "\n"}
    )
    assert ended.json()["choices"][0]["finish_reason"] == "function_call"


@pytest.mark.parametrize("stream", [False, True])
def test_a_custom_tool_gets_its_text(echo, stream):
    tool, custom = {"type": "custom", "custom": {"name": "f"}}, {"name": "f", "input": "ls"}
    past = {"role": "assistant", "tool_calls": [{"id": "c", "type": "custom", "custom": custom}]}
    body = repeating(CALL) | {"tools": [tool]}
    body["messages"].insert(0, past)
    if stream:
        with echo.stream(CHAT, body) as events:
            *_, last, _ = events
    [choice] = (last if stream else echo.http.post(CHAT, json=body).json())["choices"]
    [call] = choice["delta" if stream else "message"]["tool_calls"]
    assert (call["type"], call["custom"]) == ("custom", custom)


def test_items_of_a_response_can_change_its_tools(echo):
    a, b, c = ({"type": "function", "name": name} for name in "abc")
    items = [
        {"type": "tool_search_output", "tools": [b]},
        {
            "type": "configuration_update",
            "tools": {"add": [{"definition": c}], "remove": [a]},
            "reasoning": {"effort": "low"},
        },
    ]
    reply = echo.http.post(
        RESPONSES, json={"input": [*items, *HELLO], "tools": [a], "max_tokens": 1}
    ).json()
    assert (reply["tools"], reply["reasoning"]) == ([b, c], {"effort": "low"})


def test_a_message_can_define_a_tool(echo):
    definition = {"name": "f", "input_schema": {"type": "object"}}
    addition = {
        "type": "tool_addition",
        "tool": {"type": "tool_definition", "definition": definition},
    }
    turn = {"role": "user", "content": [addition, {"type": "text", "text": CALL}]}
    assert message(echo, [turn], len(CALL)).content[0].input == {"input": "ls"}


def test_a_stream_interval_gathers_tokens(echo):
    answer = ask(echo, prompt="abc", max_tokens=100, stream_interval=40)
    assert answer.only.text == ("abc" * 34)[:100]
    assert all(len(delta) >= 40 for delta in answer.deltas[1:-1])
    assert 2 <= len(answer.deltas) <= 4


@pytest.mark.parametrize(
    ("sizes", "text"), [((3, 0), "abc" * 4), ((6, 4), "abc" * 8), ((2, 0), "abc" * 9)]
)
def test_repetition_ends_an_answer(echo, sizes, text):
    rule = {"max_pattern_size": sizes[0], "min_pattern_size": sizes[1], "min_count": 4}
    body = {"prompt": "abc", "max_tokens": 27, "repetition_detection": rule}
    [choice] = echo.http.post(COMPLETIONS, json=body).json()["choices"]
    assert (choice["text"], choice["finish_reason"]) == (
        text,
        "repetition" if len(text) < 27 else "length",
    )
