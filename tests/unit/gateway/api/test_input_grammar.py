import re

import pytest

from gateway.api.core.chat.input_grammar import MAX_PATTERN_CHARS, pattern_of
from shared.errors import RequestError
from tests.support.custom_tools import PATCH, PATCH_GRAMMAR

SUMS = """
// A comment, with "quotes" and a / in it.
?start: term (OP term)* -> sum
      | "none"i
term.2: INT | "-" ["."] "a".."f"~2..3
OP: "+" | /[*\\/]/
%import common (INT, WS_INLINE)
%ignore WS_INLINE
"""


@pytest.mark.parametrize(
    ("syntax", "grammar", "right", "wrong"),
    [
        ("lark", PATCH_GRAMMAR, [PATCH], [PATCH[1:], PATCH.replace("+", "")]),
        ("lark", SUMS, ["1", " 1 +  22/3 ", "NoNe", "-.abc*-ff"], ["1+", "1 2", "-a", "-abcd", ""]),
        ("lark", 'start: "a.b" "\\n"{,2} "(" ', ["a.b(", "a.b\n\n("], ["axb(", "a.b\n\n\n("]),
        ("regex", r"^\d+|x\$", ["12", "x$"], ["12a", "ax$"]),
    ],
)
def test_the_pattern_takes_what_the_grammar_takes(syntax, grammar, right, wrong):
    pattern = pattern_of(syntax, grammar)
    assert [text for text in right + wrong if re.fullmatch(pattern, text)] == right


DOUBLING = "\n".join(["start: r0", *(f"r{n}: r{n + 1} r{n + 1}" for n in range(99)), 'r99: "a"'])
CHAIN = "\n".join(["start: r0", *(f"r{n}: r{n + 1}" for n in range(2000)), 'r2000: "a"'])


@pytest.mark.parametrize(
    "grammar",
    [
        *(
            'start: "(" start ")" | "a"',
            'start: list{"a"}',
            "start: N\n%import common.INT -> N",
            "start: %json {}",
        ),
        *('start: "\\ud800"', f'start: "{"a" * MAX_PATTERN_CHARS}"', DOUBLING, CHAIN),
    ],
    ids=lambda grammar: grammar[:20],
)
def test_a_grammar_that_no_regex_of_a_bounded_size_can_be_has_none(grammar):
    assert pattern_of("lark", grammar) is None


@pytest.mark.parametrize(
    ("syntax", "grammar", "named"),
    [("lark", "start: word", "'word'"), ("lark", 'sum: "a"', "'start'"), ("gbnf", "a", "syntax")],
)
def test_a_mistake_is_named(syntax, grammar, named):
    with pytest.raises(RequestError, match=named):
        pattern_of(syntax, grammar)
