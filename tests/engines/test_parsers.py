"""Reasoning and the calls that a model makes by itself, on both engines."""

import json

import openai
import pytest

from tests.support.asking import HELLO, ask, ask_whole, refusal, refused_field
from tests.support.scripted_model import CALLS, SCRIPT
from tests.support.seamed_engines import SEAMED
from tests.support.smollm import force

CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "get_weather", "parameters": CITY}},
    {"type": "function", "function": {"name": "get_time"}},
]


def calls_of(choice):
    return [(name, json.loads(arguments)) for name, arguments in choice.calls]


def test_reasoning_content_and_parallel_calls(scripted):
    choice = ask(scripted, tools=TOOLS).only
    assert (choice.reasoning, choice.text.strip()) == ("Snow, perhaps?", "Let me look.")
    assert (calls_of(choice), choice.finish_reason) == (CALLS, "tool_calls")


def test_the_sdk_accumulates_the_calls(scripted):
    with openai.OpenAI(base_url=f"{scripted.url}/v1", api_key="unused") as client:
        model = client.models.list().data[0].id
        with client.chat.completions.stream(model=model, messages=HELLO, tools=TOOLS) as stream:
            calls = stream.get_final_completion().choices[0].message.tool_calls
    assert [(call.function.name, json.loads(call.function.arguments)) for call in calls] == CALLS
    assert len({call.id for call in calls}) == 2


def test_one_call_at_most_and_no_reasoning(scripted):
    choice = ask(scripted, tools=TOOLS, parallel_tool_calls=False, include_reasoning=False).only
    assert (calls_of(choice), choice.reasoning) == (CALLS[:1], "")


@pytest.mark.parametrize("options", [{}, {"tools": TOOLS, "tool_choice": "none"}])
def test_without_tools_in_play_no_call_is_made(scripted, options):
    choice = ask(scripted, **options).only
    assert (choice.reasoning, choice.calls, choice.finish_reason) == ("Snow, perhaps?", [], "stop")
    assert choice.text.startswith("Let me look.")


def test_a_cut_answer_says_so(scripted):
    thinking = ask(scripted, tools=TOOLS, max_tokens=2).only
    assert (thinking.reasoning, thinking.text, thinking.finish_reason) == ("Snow, ", "", "length")
    calling = ask(scripted, tools=TOOLS, max_tokens=8).only
    assert (calling.calls, calling.finish_reason) == ([["get_weather", '{"city": "To']], "length")


def test_a_completion_is_not_parsed(scripted):
    assert ask(scripted, prompt="A").only.text == "".join(SCRIPT)


@pytest.mark.parametrize("seams", [{}, SEAMED], ids=["whole", "resumed"])
def test_a_grammar_waits_for_reasoning_that_the_prompt_began(scripted, seams):
    opened = {
        "messages": [*HELLO, {"role": "assistant", "content": "<think>"}],
        "continue_final_message": True,
        **seams,
    }
    choice = ask(scripted, **opened, structured_outputs={"choice": ["yes"]}, max_tokens=50).only
    assert (choice.reasoning, choice.text) == ("Snow, perhaps?", "yes")
    forced = {"tools": TOOLS[:1], "tool_choice": "required", "parallel_tool_calls": False}
    choice = ask(scripted, **opened, **forced, max_tokens=200).only
    assert (choice.reasoning, calls_of(choice)) == (
        "Snow, perhaps?",
        [("get_weather", {"city": "Oslo"})],
    )


@pytest.mark.parametrize("seams", [{}, SEAMED], ids=["whole", "resumed"])
def test_a_strict_tool_is_held_to_its_schema(scripted, seams):
    strict = [{"type": "function", "function": {**TOOLS[0]["function"], "strict": True}}]
    choice = ask(scripted, tools=strict, max_tokens=60, **seams).only
    assert (choice.reasoning, choice.text[:12]) == ("Snow, perhaps?", "Let me look.")
    assert calls_of(choice)[0] == ("get_weather", {"city": "Oslo"})


def test_a_bad_word_is_seen_across_a_seam(scripted):
    options = {"prompt": "A", "max_tokens": 3, "bad_words": ["Snow, perhaps?"], **SEAMED}
    text = ask(scripted, **options).only.text
    assert (text.startswith("<think>Snow, "), "perhaps?" in text) == (True, False)


@pytest.mark.parametrize(
    "schema", [{"type": "string", "pattern": "(ab["}, {"$ref": "#/$defs/none"}]
)
def test_a_bad_schema_is_refused_beside_a_parser_too(scripted, schema):
    assert refused_field(scripted, structured_outputs={"json": schema}) == "structured_outputs"
    message = refusal(scripted, structured_outputs={"json": schema})["message"]
    assert "`structured_outputs`" in message
    assert ".cc:" not in message


def test_an_id_that_the_tokenizer_lacks_has_no_text(scripted):
    answer = ask(
        scripted,
        prompt=[scripted.last_id],
        echo=True,
        logprobs=1,
        max_tokens=2,
        **force(scripted.last_id),
    )
    assert (answer.only.text, answer.only.logprobs["tokens"]) == ("", [""] * 3)


def test_a_format_leaves_the_model_a_way_to_call_its_tools(scripted):
    """The model is pushed to open a call, and then goes on with its script."""
    [opening] = scripted.http.post("/tokenize", json={"prompt": "<tool_call>"}).json()["tokens"]
    tools = [
        {"type": "function", "function": {"name": "get_weather", "parameters": {"type": "object"}}}
    ]
    form = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"const": "none"}}}
    body = {"tools": tools, "response_format": form, "max_tokens": 12, "parallel_tool_calls": False}
    called = ask_whole(scripted, **body, logit_bias={opening: 10}).only
    assert called.calls[0][0] == "get_weather"
    answered = ask_whole(
        scripted, **body, logit_bias={opening: -100, 44: -100, 198: -100, 216: -100, 1116: -100}
    ).only
    assert (answered.calls, answered.text) == ([], '"none"')
