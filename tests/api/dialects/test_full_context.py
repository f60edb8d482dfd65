"""What agents use to keep a conversation within the context, and how they learn that it is full."""

import re

import pytest
from anthropic.types import ModelInfo

from bench.servers import SIMULATED
from bench.simulated import answer_to
from gateway.api.dialects.anthropic.context_editing import CLEARED
from tests.support.dialects import (
    MESSAGES,
    RESPONSES,
    anthropic_client,
    kinds,
    message_events,
    openai_client,
)
from tests.support.in_process import InProcessServer

CONTEXT = 1000
CLEAR = {"type": "clear_tool_uses_20250919"}


@pytest.fixture(scope="module")
def simulated():
    flags = ["--step-seconds=0", f"--max-model-len={CONTEXT}"]
    with InProcessServer("m", *flags, engine=SIMULATED) as server:
        yield server


def history(results):
    """Each is a tool's name and what it gave."""
    messages = [{"role": "user", "content": "Go"}]
    for number, (name, text) in enumerate(results):
        use = {"type": "tool_use", "id": f"c{number}", "name": name, "input": {"n": number}}
        result = {"type": "tool_result", "tool_use_id": f"c{number}", "content": text}
        messages += [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    return messages


def edited(server, results, edit):
    """The answer, which tells of the whole prompt, and the edits that were applied."""
    asked = {"model": "m", "messages": history(results), "max_tokens": 9}
    managed = {"context_management": {"edits": [edit]}} if edit else {}
    with anthropic_client(server) as client:
        reply = client.beta.messages.create(**asked, **managed)
    events = message_events(server, **asked, **managed)
    report = reply.context_management and reply.context_management.to_dict()
    assert events[-2].get("context_management") == report
    return reply.content[0].text, report and report["applied_edits"]


def test_old_results_are_cleared_once_the_context_is_nearly_full(simulated):
    results = [("read", letter * 200) for letter in "abcdef"]
    text, [report] = edited(simulated, results, CLEAR)
    assert text == edited(simulated, [("read", CLEARED)] * 3 + results[3:], None)[0]
    saved = 3 * (200 - len(CLEARED))
    assert report == {**CLEAR, "cleared_tool_uses": 3, "cleared_input_tokens": saved}
    body = {"messages": history(results), "context_management": {"edits": [CLEAR]}}
    counts = simulated.http.post(f"{MESSAGES}/count_tokens", json=body).json()
    assert counts["context_management"]["original_input_tokens"] - counts["input_tokens"] == saved


@pytest.mark.parametrize(
    ("settings", "cleared"),
    [
        ({}, ""),
        ({"trigger": {"type": "input_tokens", "value": 100}}, "ab"),
        ({"trigger": {"type": "tool_uses", "value": 5}}, ""),
        ({"trigger": {"type": "tool_uses", "value": 4}}, "ab"),
        ({"trigger": {"type": "tool_uses", "value": 0}, "exclude_tools": ["a"]}, "b"),
        (
            {
                "trigger": {"type": "tool_uses", "value": 0},
                "keep": {"type": "tool_uses", "value": 0},
            },
            "abcde",
        ),
        (
            {
                "trigger": {"type": "tool_uses", "value": 0},
                "clear_at_least": {"type": "input_tokens", "value": 500},
            },
            "",
        ),
    ],
)
def test_each_setting_of_an_edit(simulated, settings, cleared):
    results = [(letter, letter * 100) for letter in "abcde"]
    text, reports = edited(simulated, results, CLEAR | settings)
    expected = [(name, CLEARED if name in cleared else given) for name, given in results]
    assert (text, len(reports)) == (edited(simulated, expected, None)[0], bool(cleared))


def test_counting_for_an_edit_is_no_request_of_its_own(launch, tmp_path):
    config = tmp_path / "headrace.toml"
    config.write_text('[[keys]]\nname = "a"\nkey = "unused"\nrequests-per-minute = 2\n')
    server = launch("m", "--config", config, engine=SIMULATED)
    server.http.headers["x-api-key"] = "unused"
    edit = CLEAR | {"trigger": {"type": "tool_uses", "value": 0}}
    assert edited(server, [("read", "a" * 99)] * 4, edit)[1][0]["cleared_tool_uses"] == 1


def test_claude_code_can_read_by_how_much_a_prompt_is_too_long(simulated):
    body = {"messages": [{"role": "user", "content": "a" * CONTEXT}], "max_tokens": 9}
    text = simulated.http.post(MESSAGES, json=body).json()["error"]["message"]
    assert re.match(f"prompt is too long: {CONTEXT + 1} tokens > {CONTEXT} maximum", text)


def test_codex_gets_a_failed_response_where_others_get_a_400(simulated):
    body, codex = {"input": "a" * CONTEXT, "store": False}, {"originator": "codex_cli_rs"}
    with simulated.named_events(RESPONSES, body, headers=codex) as stream:
        events = list(stream)
    assert kinds(events) == ["response.created", "response.in_progress", "response.failed"]
    assert events[-1]["response"]["error"]["code"] == "context_length_exceeded"
    assert simulated.http.post(RESPONSES, json=body | {"stream": True}).status_code == 400
    wrong = {"input": "a", "stream": True, "store": False, "logit_bias": {"999": 1}}
    assert simulated.http.post(RESPONSES, json=wrong, headers=codex).status_code == 400


def test_the_input_of_a_response_is_counted_with_its_history(simulated):
    with openai_client(simulated) as client:
        first = client.responses.create(model="m", input="one", max_output_tokens=4)
        asked = {"model": "m", "input": "two", "previous_response_id": first.id}
        counted = client.responses.input_tokens.count(**asked)
        second = client.responses.create(**asked, max_output_tokens=1)
        too_long = client.responses.input_tokens.count(model="m", input="a" * 2 * CONTEXT)
    prompt = f"one\n{answer_to('one', 4)}\ntwo"
    assert counted.input_tokens == second.usage.input_tokens == len(prompt)
    assert (too_long.object, too_long.input_tokens) == ("response.input_tokens", 2 * CONTEXT)


def test_anthropics_client_finds_the_context_in_the_list_of_models(simulated):
    with anthropic_client(simulated) as client:
        page = client.models.list()
        [listed], one = page, client.models.retrieve("m")
    assert (page.has_more, page.first_id, page.last_id) == (False, "m", "m")
    assert ModelInfo.model_validate(listed.to_dict()).max_input_tokens == CONTEXT
    assert one == listed
