import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine_worker.processing.parsing.answer import AnswerParser
from engine_worker.processing.parsing.hermes import HermesCalls
from engine_worker.processing.parsing.think import ThinkParser
from gateway.scheduler.events import join_calls
from shared.outputs import Finish, Output
from shared.prompts import ToolUse

AWKWARD = st.lists(st.sampled_from([*'{}[]",\\ 雪a', "</tool_call>", "<think>"])).map("".join)
ARGUMENTS = st.dictionaries(AWKWARD, AWKWARD | st.dictionaries(AWKWARD, st.integers()), max_size=2)
CALLS = st.lists(st.tuples(st.text('ab"é', min_size=1), ARGUMENTS), max_size=3)
CUTS = st.lists(st.integers(0, 300))


def parse(text, cuts=(), mode="auto"):
    parser = AnswerParser(
        ThinkParser(False, HermesCalls() if mode == "auto" else None),
        ToolUse("", mode),
        mode == "auto",
    )
    output, edges = Output(0, 1, [], ""), sorted(cuts)
    for start, end in zip([0, *edges], [*edges, None], strict=True):
        output.finish = Finish("stop") if end is None else None
        parser.read(text[start:end], 0, output)
    calls = [(call.name, call.arguments) for call in join_calls(output.calls or [])]
    return output.reasoning, output.text, calls


def written(calls):
    return [json.dumps({"name": name, "arguments": arguments}) for name, arguments in calls]


@given(st.text("a<>/ "), st.text("b<> "), CALLS, CUTS)
def test_hermes_calls_however_the_text_is_cut(thought, content, calls, cuts):
    tagged = "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in written(calls))
    expected = [(name, json.dumps(arguments)) for name, arguments in calls]
    assert parse(f"<think>{thought}</think>{content}{tagged}", cuts) == (thought, content, expected)


@given(CALLS, CUTS)
def test_required_calls_however_the_text_is_cut(calls, cuts):
    expected = [(name, json.dumps(arguments)) for name, arguments in calls]
    assert parse(f"[{', '.join(written(calls))}]", cuts, "required") == ("", "", expected)


FRAGMENTS = [
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    '{"name": "f", "arguments": {',
    *'}"\n<a',
]


@given(st.lists(st.sampled_from(FRAGMENTS)).map("".join), CUTS)
def test_malformed_text_parses_alike_however_it_is_cut(text, cuts):
    assert parse(text, cuts) == parse(text)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            '<tool_call>{"arguments": {"a": 1}, "name": "f"}</tool_call>',
            ("", "", [("f", '{"a": 1}')]),
        ),
        *[
            (f"<tool_call>{{{call}}}</tool_call>", ("", "", [("f", '{"a": 1}')]))
            for call in (
                '"name":"f","parameters":{"a": 1}',
                '"args": {"a": 1}, "name": "f"',
                '"name": "f", "a": 1',
            )
        ],
        *[
            (
                f'<tool_call>{first}\n<tool_call>{{"name": "g"}}</tool_call>',
                ("", "", [("f", "{}"), ("g", "{}")]),
            )
            for first in ('{"name": "f", "arguments": {}}', '{"name": "f"}')
        ],
        ('<tool_call>{"name": "f", "arguments": {}} Done.', ("", "Done.", [("f", "{}")])),
        ('<tool_call>{"name": "f"}', ("", "", [("f", "{}")])),
        ("<tool_call>not JSON</tool_call>.", ("", "<tool_call>not JSON</tool_call>.", [])),
        ("The tag <think> is text here <tool", ("", "The tag <think> is text here <tool", [])),
        ("\n<think>unfinished</thi", ("unfinished</thi", "", [])),
    ],
)
def test_unusual_forms(text, expected):
    assert parse(text) == expected
