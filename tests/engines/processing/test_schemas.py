"""Schemas as pydantic, zod and MCP servers write them."""

import json
import sys

import pytest

from engine_worker.processing.grammars.compiler import GrammarCompiler
from engine_worker.processing.grammars.schemas import enforceable
from engine_worker.processing.text.fast_tokenizer import wrap_tokenizer
from gateway.api.core.chat.tools import Function, Tool, tool_use
from shared.calls import forcing_grammar
from shared.errors import RequestError
from shared.sampling import Grammar
from tests.support.smollm import END, VOCABULARY

INTEGER, STRING = {"type": "integer"}, {"type": "string"}
LARGEST = sys.float_info.max
ZODS_EMAIL = (
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9\-]+\.)+[A-Za-z]{2,}$"
)
# Each with a value that it allows, and one that it does not.
EXACT = [
    (INTEGER | {"minimum": -(2**63), "maximum": 2**63 - 1}, -1_700_000_000_000_000_000, 2**64),
    (INTEGER | {"exclusiveMinimum": -(2**64), "exclusiveMaximum": 2**64}, 7, 2**65),
    ({"type": "number", "minimum": -LARGEST, "maximum": LARGEST}, -2.5, "a"),
    ({"type": ["number", "null"], "maximum": 3.4028235e38}, 1, 10**39),
    ({"type": "number", "minimum": 5e-324}, 0.5, 0),
    ({"type": "array", "items": INTEGER, "maxItems": 2**31 - 1}, [1], ["a"]),
    (STRING | {"maxLength": 2**53}, "a", 1),
    ({"anyOf": [{"not": {}}, STRING]}, "a", 1),
    ({"type": "object", "propertyNames": STRING, "additionalProperties": INTEGER}, {"a": 1}, []),
]
ODD = [
    (STRING | {"pattern": ZODS_EMAIL, "format": "email"}, "a@b.org", "a"),
    (STRING | {"pattern": r"\bfoo", "minLength": 3}, "foo", "f"),
    (STRING | {"format": "path"}, "/a", 1),
    (STRING | {"minLength": "3", "enum": None}, "abc", 1),
    (INTEGER | {"minimum": 10**19}, 10**19, "a"),
    ({"type": "number", "multipleOf": 1e-12}, 1.5, "a"),
    ({"type": "array", "items": INTEGER, "maxItems": 100_000, "uniqueItems": True}, [1], ["a"]),
    ({"type": "array", "items": INTEGER, "minItems": 2**31}, [1], ["a"]),
    ({"type": "any", "enum": [1, "a"]}, "a", 2),
    (STRING | {"if": {"minLength": 1}, "then": {"maxLength": 9}}, "a", 1),
    ({"type": "object", "patternProperties": {"a": STRING, "b": INTEGER}}, {"b": 1}, 1),
    (
        {"type": "object", "properties": {"a": STRING, "b": STRING}, "minProperties": 2},
        {},
        {"a": 1},
    ),
]
BROKEN = [STRING | {"pattern": "(ab["}, {"$ref": "#/nowhere"}, {"$ref": "https://example.org/a"}]


@pytest.fixture(scope="module")
def allows(tokenizer):
    codec = wrap_tokenizer(tokenizer, VOCABULARY, frozenset({END}))
    compiler = GrammarCompiler(codec.grammar_tokenizer)

    def check(grammar, value):
        matcher, ids = (
            compiler.matcher(enforceable(grammar)),
            codec.encode(json.dumps(value), False),
        )
        return matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()

    return check


def holding(schema):
    properties = {"x": schema, "y": {"const": 1}}
    return {"type": "object", "properties": properties, "required": ["x", "y"]}


def as_format(schema, is_strict):
    return Grammar("json", json.dumps(holding(schema)), "response_format", ("",) * (not is_strict))


def as_tools(*functions):
    return forcing_grammar(tool_use([Tool(function=f) for f in functions], "required", True))


@pytest.mark.parametrize(
    ("schema", "good", "bad", "is_strict"),
    [(*case, True) for case in EXACT] + [(*case, False) for case in EXACT + ODD],
)
def test_all_that_can_be_enforced_is(allows, schema, good, bad, is_strict):
    grammar = as_format(schema, is_strict)
    answers = [{"x": good, "y": 1}, {"x": bad, "y": 1}, {"x": good, "y": 2}]
    assert [allows(grammar, answer) for answer in answers] == [True, False, False]


@pytest.mark.parametrize(
    ("schema", "is_strict"), [(case[0], True) for case in ODD] + [(s, False) for s in BROKEN]
)
def test_a_strict_or_broken_format_is_refused_in_plain_words(allows, schema, is_strict):
    with pytest.raises(RequestError, match="`response_format`") as raised:
        allows(as_format(schema, is_strict), 1)
    assert "backtrace" not in str(raised.value)


@pytest.mark.parametrize("schema", [case[0] for case in ODD] + BROKEN)
def test_one_odd_tool_neither_fails_the_request_nor_loosens_another(allows, schema):
    grammar = as_tools(
        Function("odd", None, holding(schema)), Function("f", None, holding(STRING), True)
    )
    calls = [[{"name": "f", "arguments": {"x": x, "y": 1}}] for x in ("a", 1)]
    assert [allows(grammar, call) for call in calls] == [True, False]


def test_a_strict_tool_is_not_loosened_beside_an_odd_one(allows):
    odd = holding(ODD[0][0])
    with pytest.raises(RequestError, match="look-around"):
        allows(as_tools(Function("odd", None, odd), Function("f", None, odd, True)), 1)
