"""The official SDKs in the Responses and Messages dialects, on both engines."""

import json

import pydantic

from tests.support.asking import ask_whole
from tests.support.dialects import (
    anthropic_client,
    message,
    model_of,
    openai_client,
    respond,
    said,
)
from tests.support.scripted_model import CALLS
from tests.support.smollm import CONTEXT, KIWI, force

QUESTION = {"role": "user", "content": "What is the weather like, and the time?"}
RESULTS = ["Two degrees and snow", "Noon"]
SCHEMAS = {
    "get_weather": {"type": "object", "properties": {"city": {"type": "string"}}},
    "get_time": {"type": "object", "properties": {}},
}


class PrepareResult(pydantic.BaseModel):
    is_fruit: bool


def tokens_of_the_second_turn(server, call_ids):
    """As a chat counts them, to show that all of the first turn reaches the model."""
    calls = [
        {"id": id, "type": "function", "function": {"name": name, "arguments": json.dumps(given)}}
        for id, (name, given) in zip(call_ids, CALLS, strict=True)
    ]
    answer = {"content": "Let me look.", "reasoning": "Snow, perhaps?", "tool_calls": calls}
    results = [
        {"role": "tool", "tool_call_id": id, "content": result}
        for id, result in zip(call_ids, RESULTS, strict=True)
    ]
    tools = [
        {"type": "function", "function": {"name": n, "parameters": s}} for n, s in SCHEMAS.items()
    ]
    messages = [QUESTION, {"role": "assistant", **answer}, *results]
    chat = ask_whole(server, messages=messages, tools=tools, tool_choice="none", max_tokens=1)
    return chat.usage["prompt_tokens"]


def test_openais_sdk_streams_two_turns_with_tools(scripted):
    tools = [{"type": "function", "name": n, "parameters": s} for n, s in SCHEMAS.items()]
    common = {"model": model_of(scripted), "tools": tools, "temperature": 0}

    def turn(**options):
        with client.responses.stream(**common, **options) as stream:
            return stream.get_final_response()

    with openai_client(scripted) as client:
        first = turn(input=[QUESTION])
        thought, _, *calls = first.output
        assert (thought.content[0].text, first.output_text) == ("Snow, perhaps?", "Let me look.")
        assert [(call.name, json.loads(call.arguments)) for call in calls] == CALLS
        assert 0 < first.usage.output_tokens_details.reasoning_tokens < first.usage.output_tokens
        results = [
            {"type": "function_call_output", "call_id": call.call_id, "output": result}
            for call, result in zip(calls, RESULTS, strict=True)
        ]
        by_id = turn(input=results, previous_response_id=first.id, tool_choice="none")
        in_full = turn(input=[QUESTION, *first.output, *results], tool_choice="none", store=False)
    for second in (by_id, in_full):
        assert [item.type for item in second.output] == ["reasoning", "message"]
        expected = tokens_of_the_second_turn(scripted, [call.call_id for call in calls])
        assert second.usage.input_tokens == expected > first.usage.input_tokens


def test_anthropics_sdk_streams_two_turns_with_tools(scripted):
    tools = [{"name": name, "input_schema": schema} for name, schema in SCHEMAS.items()]
    common = {"model": model_of(scripted), "tools": tools, "thinking": {"type": "adaptive"}}

    def turn(**options):
        greedy = {"temperature": 0}
        with client.messages.stream(
            **common, **options, max_tokens=99, extra_body=greedy
        ) as stream:
            return stream.get_final_message()

    with anthropic_client(scripted) as client:
        first = turn(messages=[QUESTION])
        thought, text, *calls = first.content
        assert (thought.thinking, text.text) == ("Snow, perhaps?", "Let me look.")
        assert ([(call.name, call.input) for call in calls], first.stop_reason) == (
            CALLS,
            "tool_use",
        )
        results = [
            {"type": "tool_result", "tool_use_id": call.id, "content": result}
            for call, result in zip(calls, RESULTS, strict=True)
        ]
        history = [
            QUESTION,
            {"role": "assistant", "content": first.content},
            {"role": "user", "content": results},
        ]
        second = turn(messages=history, tool_choice={"type": "none"})
        counted = client.messages.count_tokens(
            **common, messages=history, tool_choice={"type": "none"}
        )
    assert ([b.type for b in second.content], second.stop_reason) == (
        ["thinking", "text"],
        "end_turn",
    )
    read = second.usage.input_tokens + second.usage.cache_read_input_tokens
    assert (
        read == counted.input_tokens == tokens_of_the_second_turn(scripted, [c.id for c in calls])
    )


def test_both_dialects_say_what_a_chat_says(smollm):
    system, question = "Answer briefly.", "What is the capital of France?"
    messages = [{"role": "system", "content": system}, {"role": "user", "content": question}]
    text = ask_whole(smollm, messages=messages, max_tokens=30).only.text
    assert "Paris" in text
    response = respond(
        smollm, instructions=system, input=question, temperature=0, max_output_tokens=30
    )
    assert said(response) == [("message", text)]
    assert message(smollm, question, 30, system=system, temperature=0).content[0].text == text


def test_each_sdk_parses_a_typed_answer(server):
    model, messages = model_of(server), [{"role": "user", "content": "Is a kiwi a fruit?"}]
    with openai_client(server) as client:
        response = client.responses.parse(model=model, input=messages, text_format=PrepareResult)
    with anthropic_client(server) as client:
        reply = client.messages.parse(
            model=model, messages=messages, output_format=PrepareResult, max_tokens=200
        )
    assert (type(response.output_parsed), type(reply.parsed_output)) == (
        PrepareResult,
        PrepareResult,
    )


def test_a_tool_can_be_forced(server):
    schema = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
    schema["additionalProperties"] = False
    response = respond(
        server,
        input="Hello",
        tools=[{"type": "function", "name": "look", "parameters": schema}],
        tool_choice={"type": "function", "name": "look"},
        temperature=0,
    )
    assert [json.loads(call["arguments"]) for call in response["output"]] == [{"city": "Oslo"}]
    tools, choice = [{"name": "look", "input_schema": schema}], {"type": "tool", "name": "look"}
    reply = message(server, "Hello", 99, tools=tools, tool_choice=choice, temperature=0)
    assert ([call.input for call in reply.content], reply.stop_reason) == (
        [{"city": "Oslo"}],
        "tool_use",
    )


def test_an_agent_may_ask_for_more_tokens_than_the_context_holds(server):
    reply = message(server, "Hello", 4 * CONTEXT, stop_sequences=["i kiwi"], **force(KIWI))
    assert (reply.content[0].text, reply.stop_reason) == (" kiw", "stop_sequence")
    assert reply.stop_sequence == "i kiwi"
