"""What both real engines refuse, and that they serve on afterwards."""

import pytest

from gateway.api.core.chat.conversation import Conversation
from gateway.api.dialects.openai.chat import ChatRequest
from gateway.api.dialects.openai.completions import CompletionRequest
from tests.support.asking import ask, ask_whole, refusal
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
        ({"allowed_token_ids": [VOCABULARY]}, "allowed_token_ids"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"prompt": "A", "logprobs": 21}, "logprobs"),
        ({"prompt_logprobs": 21}, "prompt_logprobs"),
        ({"n": 128, "logprobs": True, "top_logprobs": 20}, "logprobs"),
        ({"min_tokens": 5, "max_tokens": 4}, "min_tokens"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"n": 3, "best_of": 2}, "best_of"),
        ({"length_penalty": 2}, "length_penalty"),
        ({"use_beam_search": True, "n": 11}, "n"),
        ({"use_beam_search": True, "presence_penalty": 1}, "presence_penalty"),
        ({"guided_regex": "a", "guided_json": {}}, "guided_regex"),
        ({"suffix": "a"}, "suffix"),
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


@pytest.mark.parametrize(
    ("base", "types"),
    [({}, [ChatRequest, Conversation]), ({"prompt": "A"}, [CompletionRequest])],
    ids=["chat", "completion"],
)
def test_every_optional_field_may_be_null(server, base, types):
    nulls = {name: None for kind in types for name in kind.__struct_fields__ if name != "messages"}
    del nulls["stream_options"]
    options = {**base, "max_tokens": 2, **force(KIWI)}
    assert ask(server, **nulls | options) == ask_whole(
        server, **options, stream_options={"include_usage": True}
    )


def test_a_bare_nan(server):
    response = server.http.post("/v1/completions", content=b'{"prompt": "A", "top_p": NaN}')
    assert response.status_code == 400
