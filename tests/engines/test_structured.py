"""Grammars and forced tool calls on both engines, with no parser flag."""

import json
import re
import sys

import jsonschema
import pytest

from tests.support.asking import HELLO, ask, ask_whole, refused_field
from tests.support.server import wait_for
from tests.support.smollm import KIWI, force

PLACE = {
    "type": "object",
    "properties": {
        "city": {"$ref": "#/$defs/City"},
        "days": {"type": "integer", "minimum": 1, "maximum": 7},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
    "$defs": {"City": {"enum": ["Paris", "Tōkyō", 'a "}" town']}},
}
WEATHER = {
    "type": "function",
    "function": {"name": "get_weather", "parameters": PLACE, "strict": True},
}
CLOCK = {"type": "function", "function": {"name": "get_time"}}
JSON_PLEASE = [{"role": "user", "content": "Give a very short JSON object with one key, name."}]


def schema_format(schema, **fields):
    form = {"name": "a", "schema": schema, **fields}
    return {"response_format": {"type": "json_schema", "json_schema": form}}


def named(name):
    return {"type": "function", "function": {"name": name}}


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {"type": "null"}


@pytest.mark.parametrize(
    "options",
    [
        schema_format(PLACE),
        {"structured_outputs": {"json": PLACE}},
        {"structured_outputs": {"json": json.dumps(PLACE)}, "prompt": "JSON:", "max_tokens": 200},
        {**schema_format(PLACE), "temperature": 2, "seed": 1, "n": 2},
    ],
)
def test_a_schema_holds(server, options):
    for choice in ask(server, **options).choices:
        jsonschema.validate(json.loads(choice.text), PLACE)
        assert choice.finish_reason == "stop"


def test_json_object_and_text(smollm):
    answer = ask(
        smollm, messages=JSON_PLEASE, response_format={"type": "json_object"}, max_tokens=200
    )
    assert isinstance(json.loads(answer.only.text), dict)
    assert (
        ask(smollm, response_format={"type": "text"}, max_tokens=1, **force(KIWI)).only.text
        == " kiwi"
    )


def test_white_space_cannot_fill_the_budget(server):
    space = 216
    answer = ask_whole(
        server,
        **schema_format({"type": "object", "additionalProperties": False}),
        max_tokens=200,
        **force(space),
    )
    assert json.loads(answer.only.text) == {}


def test_no_delta_holds_part_of_a_character(server):
    answer = ask(server, **schema_format({"const": "🦉雪"}))
    assert json.loads(answer.only.text) == "🦉雪"
    assert not any("\ufffd" in delta for delta in answer.deltas)


@pytest.mark.parametrize(
    ("constraint", "allowed"),
    [
        ({"choice": ["<think>a"]}, {"<think>a"}),
        ({"regex": "[ab]-[01]"}, {"a-0", "a-1", "b-0", "b-1"}),
        ({"choice": ["né (1)", 'say "no"']}, {"né (1)", 'say "no"'}),
        ({"grammar": 'root ::= "go " side\nside ::= "left" | "right"'}, {"go left", "go right"}),
        ({"grammar": 'start: "go " side\nside: "left" | "right"'}, {"go left", "go right"}),
    ],
)
def test_other_constraints_hold_against_a_bias(server, constraint, allowed):
    assert ask(server, structured_outputs=constraint, **force(KIWI)).only.text in allowed


@pytest.mark.parametrize(
    "options",
    [
        schema_format({"type": "string", "pattern": "(ab["}),
        schema_format({"$ref": "#/$defs/missing"}),
        schema_format({"type": "colour"}, strict=True),
        schema_format({"type": "integer", "minimum": 5, "maximum": 1}, strict=True),
        schema_format(nested(100)),
        schema_format({"description": "x" * 2**20}),
        {"response_format": {"type": "json_schema"}},
        {"response_format": {"type": "yaml"}},
        {"structured_outputs": {"regex": "(ab["}},
        {"structured_outputs": {"regex": "(" * 5000 + ")" * 5000}},
        {"structured_outputs": {"grammar": "root ::= missing"}},
        {"structured_outputs": {"grammar": "start: " + "(" * 5000}},
        {"structured_outputs": {"choice": []}},
        {"structured_outputs": {"grammar": 'start: "a" x\nx: x "b"'}},
        {"ignore_eos": True, "structured_outputs": {"choice": ["a"]}},
        {"structured_outputs": {"json": "{"}},
        {"structured_outputs": {"regex": "a", "choice": ["a"]}},
        {
            "tools": [
                {
                    "type": "function",
                    "function": {
                        "name": "f",
                        "parameters": {"properties": {"a": {"$ref": "#/none"}}},
                        "strict": True,
                    },
                }
            ],
            "tool_choice": "required",
        },
        {"tool_choice": "required", "tools": []},
        {"tool_choice": named("absent"), "tools": [WEATHER]},
    ],
    ids=lambda options: str(options)[:70],
)
def test_what_cannot_hold_is_refused(server, options):
    assert refused_field(server, **options) == next(iter(options))


@pytest.mark.parametrize(
    "options",
    [
        schema_format({"$ref": "#"}),
        {"structured_outputs": {"choice": ["a"]}, "min_tokens": 5},
        {"structured_outputs": {"choice": ["a"]}, "allowed_token_ids": [KIWI], "temperature": 1},
        {"allowed_token_ids": [2], "min_tokens": 5, "temperature": 1},
    ],
    ids=lambda options: str(options)[:70],
)
def test_contradictions_do_not_harm_the_engine(server, options):
    response = server.http.post(
        "/v1/chat/completions", json={"messages": HELLO, "max_tokens": 8, **options}
    )
    assert response.status_code in (200, 400), response.text
    assert ask_whole(server, max_tokens=1, **force(KIWI)).only.text == " kiwi"
    assert server.replicas == [("ready", 0)]


RULES = "".join(f"r{n}:r{n + 1}\n" for n in range(10_000))


def chain(length):
    links = {str(link): {"$ref": f"#/$defs/{link + 1}"} for link in range(length)}
    return {"$ref": "#/$defs/0", "$defs": {**links, str(length): {"type": "null"}}}


@pytest.mark.parametrize(
    ("constraint", "text"),
    [
        ({"regex": "(a{1000}){1000}b"}, None),
        ({"json": chain(9_900)}, "null"),
        ({"grammar": f'start: r0\n{RULES}r10000:"a"'}, "a"),
        ({"grammar": "start: x\nx: x x | /./"}, ".+"),
    ],
    ids=["repeats", "references", "rules", "ambiguity"],
)
def test_the_worst_grammars_hold_or_are_refused_and_harm_no_worker(server, constraint, text):
    body = {"prompt": "A", "structured_outputs": constraint, "max_tokens": 8}
    if text:
        assert re.fullmatch(text, ask_whole(server, **body).only.text)
    else:
        assert refused_field(server, **body) == "structured_outputs"
    wait_for(lambda: server.replicas == [("ready", 0)])


@pytest.mark.parametrize("engine", ["portable"], indirect=True)  # the two share this slow check
def test_the_widest_schema_is_refused(server):
    schema = {"type": "object", "properties": dict.fromkeys(map(str, range(19_900)), True)}
    body = {"prompt": "A", "structured_outputs": {"json": schema}}
    reply = server.http.post("/v1/completions", json=body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "structured_outputs")
    wait_for(lambda: server.replicas == [("ready", 0)])


def test_a_schema_that_is_not_strict_may_have_keywords_that_cannot_be_enforced(server):
    schema = {"type": "array", "items": {"const": 1}, "maxItems": 1, "uniqueItems": True}
    options = schema_format(schema)
    assert json.loads(ask_whole(server, **options).only.text) in ([], [1])
    options["response_format"]["json_schema"]["strict"] = True
    assert refused_field(server, **options) == "response_format"


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
        {"type": "number", "minimum": -sys.float_info.max, "maximum": sys.float_info.max},
        {"type": "array", "items": {"const": 1}, "maxItems": 100_000},
        {"type": "object", "properties": {f"p{n}": {"type": "integer"} for n in range(2000)}},
    ],
    ids=["int64", "double", "long array", "wide object"],
)
def test_schemas_at_the_limits_get_an_answer(server, schema):
    commas_and_quotes = {"logit_bias": {"28": 20, "18": 10, "109": -100, "6150": -100}}
    answer = ask_whole(server, **schema_format(schema), **commas_and_quotes, max_tokens=30)
    assert re.match(r'[-\d]|\[1|\{"', answer.only.text)


def test_a_very_ambiguous_grammar_ends_its_own_answer(server):
    grammar = {"grammar": "start: x\nx: x x | x x x | /./"}
    body = {"prompt": "A", "structured_outputs": grammar, "min_tokens": 400, "max_tokens": 400}
    reply = server.http.post("/v1/completions", json=body, timeout=100)
    assert (reply.status_code, server.replicas) == (500, [("ready", 0)])
    assert "too slow" in reply.json()["error"]["message"]


def test_parameters_with_an_id_and_properties_from_elsewhere(server):
    parameters = {
        "$id": "urn:example:tool",
        "properties": {"a": {"$ref": "#/$defs/One"}},
        "allOf": [{"properties": {"b": {"const": 2}}, "required": ["a", "b"]}],
        "$defs": {"One": {"const": 1}},
    }
    tools = [{"type": None, "function": {"name": "f", "parameters": parameters}}]
    closing = 109  # "}"
    options = {"tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 60}
    [[_, arguments]] = ask_whole(server, tools=tools, **options, **force(closing)).only.calls
    assert json.loads(arguments) == {"a": 1, "b": 2}


def test_a_named_tool(server):
    choice = ask(server, tools=[CLOCK, WEATHER], tool_choice=named("get_weather")).only
    [[name, arguments]] = choice.calls
    assert (name, choice.text, choice.finish_reason) == ("get_weather", "", "stop")
    jsonschema.validate(json.loads(arguments), PLACE)
    [[_, arguments]] = ask(server, tools=[CLOCK], tool_choice=named("get_time")).only.calls
    assert json.loads(arguments) == {}


def test_a_required_call_of_either_tool(server):
    options = {"tool_choice": "required", "parallel_tool_calls": False, "temperature": 2, "seed": 0}
    choices = ask(server, tools=[CLOCK, WEATHER], n=4, **options).choices
    for choice in choices:
        [[name, arguments]] = choice.calls
        assert (choice.text, choice.finish_reason) == ("", "tool_calls")
        jsonschema.validate(
            json.loads(arguments), PLACE if name == "get_weather" else {"const": {}}
        )


def test_parallel_calls_and_a_cut_one(server):
    comma = 28
    choice = ask(server, tools=[CLOCK], tool_choice="required", max_tokens=60, **force(comma)).only
    assert len(choice.calls) > 1
    assert choice.finish_reason == "length"
    assert all(name == "get_time" and json.loads(text) == {} for name, text in choice.calls[:-1])


def test_a_subset_of_the_tools(server):
    subset = {
        "type": "allowed_tools",
        "allowed_tools": {"mode": "required", "tools": [named("get_weather")]},
    }
    choice = ask_whole(
        server, tools=[CLOCK, WEATHER], tool_choice=subset, parallel_tool_calls=False
    ).only
    assert [name for name, _ in choice.calls] == ["get_weather"]


@pytest.mark.parametrize(
    "options",
    [
        {"tools": []},
        {"tools": [], "tool_choice": "auto"},
        {"tools": [WEATHER], "tool_choice": "none"},
    ],
)
def test_tools_that_are_not_in_play(server, options):
    assert ask(server, max_tokens=4, **options) == ask_whole(server, max_tokens=4)


def test_automatic_calls_need_a_parser_on_vllm(server, engine):
    if engine == "vllm":
        assert refused_field(server, tools=[WEATHER]) == "tool_choice"
    else:
        assert ask(server, tools=[WEATHER], max_tokens=4) == ask_whole(server, max_tokens=4)
