"""What both real engines refuse, and that they serve on afterwards."""

import pytest

from tests.support.asking import ask, refusal
from tests.support.smollm import CONTEXT, KIWI, VOCABULARY, force


@pytest.mark.parametrize(
    ("options", "field"),
    [
        *[({"prompt": [5, token]}, "prompt") for token in (VOCABULARY, -7, 2**70)],
        *[({"logit_bias": {token: 1}}, "logit_bias") for token in (VOCABULARY, -7, "kiwi")],
        *[({"stop_token_ids": [token]}, "stop_token_ids") for token in (VOCABULARY, -7)],
        *[({"prompt": prompt}, "prompt") for prompt in ("", [], [[]], ["Rain", ""], ["Rain", 5])],
        ({"messages": []}, "messages"),
        ({"n": 3_000_000}, "n"),
        ({"seed": 2**63}, "seed"),
    ],
)
def test_a_refusal_names_its_field(server, options, field):
    error = refusal(server, **options)
    assert error["param"] == field
    assert field in error["message"]
    assert ask(server, max_tokens=1, **force(KIWI)).only.text == " kiwi"


@pytest.mark.parametrize("words", [9_000, 2_000_000])
def test_a_prompt_over_the_context(server, words):
    error = refusal(server, messages=[{"role": "user", "content": "word " * words}])
    assert error["code"] == "context_length_exceeded"
    assert str(CONTEXT) in error["message"]


def test_a_budget_over_the_context_gives_the_limit_and_both_counts(server):
    error = refusal(server, prompt=[KIWI] * 93, max_tokens=8100)
    assert error["code"] == "context_length_exceeded"
    assert all(str(number) in error["message"] for number in (CONTEXT, 93, 8100))
    assert (
        ask(server, prompt=[KIWI] * 92, max_tokens=8100, stop="kiwi", **force(KIWI)).only.text
        == " "
    )


def test_extreme_values_harm_nothing(server):
    options = {"temperature": 1e-30, "top_k": 2**31 - 1, "top_p": 1e-30, "seed": 2**63 - 1}
    answer = ask(server, n=2, max_tokens=2, **options, **force(KIWI))
    assert [choice.text for choice in answer.choices] == [" kiwi kiwi"] * 2
