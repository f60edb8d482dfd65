"""The echo engine repeats its prompt, so with an open tag it would think for ever."""

import pytest

from tests.support.asking import ask, refused_field
from tests.support.dialects import blocks_of, message, respond, said
from tests.support.readings import reading

TOOLS = [{"type": "function", "function": {"name": "look"}}]  # its parser runs only beside these


def chat(echo, text, budget, max_tokens):
    messages = [{"role": "user", "content": text}]
    options = {"thinking_token_budget": budget, "max_tokens": max_tokens}
    return ask(echo, messages=messages, tools=TOOLS, **options).only


@pytest.mark.parametrize("budget", [0, 1, 5])
def test_reasoning_is_closed_at_the_budget_and_the_answer_follows(echo, budget):
    choice = chat(echo, "<think>" + "a" * 99, budget, len("<think></think>") + budget + 3)
    assert (choice.reasoning, choice.text) == ("a" * budget, "aaa")


def test_a_character_is_finished_first(echo):
    assert chat(echo, "<think>" + "雪" * 99, 4, 30).reasoning == "雪雪"


@pytest.mark.parametrize(
    ("text", "budget", "reasoning", "content"),
    [
        ("<think>ab</think>cdefghij", 20, "ab", "cdefghij"),
        ("Use <think> tags freely", 1, "", "Use <think> tags freely"),
        ("<think>abcdefghij", -1, "abcdefghij", ""),
    ],
)
def test_nothing_else_is_closed(echo, text, budget, reasoning, content):
    choice = chat(echo, text, budget, len(text))
    assert (choice.reasoning, choice.text) == (reasoning, content)


def test_a_completion_whose_prompt_opens_the_block(echo):
    answer = ask(echo, prompt="abcdefghijklmnop<think>", thinking_token_budget=2, max_tokens=12)
    assert answer.only.text == "ab</think>kl"


def test_the_closing_tag_counts_toward_max_tokens(echo):
    answer = ask(echo, prompt="abc<think>", thinking_token_budget=2, max_tokens=5)
    assert (answer.only.text, answer.only.finish_reason) == ("ab</t", "length")


def test_each_dialect_has_it_and_it_is_no_preemption(echo):
    text, tools = "<think>" + "a" * 99, [{"name": "look", "input_schema": {"type": "object"}}]
    before = reading(echo, "vllm:num_preemptions_total")
    reply = message(echo, text, 20, tools=tools, thinking={"type": "enabled", "budget_tokens": 3})
    assert [block.get("thinking") or block["text"] for block in blocks_of(reply)] == ["aaa", "aa"]
    tools = [{"type": "function", "name": "look"}]
    response = respond(echo, input=text, tools=tools, thinking_token_budget=3, max_output_tokens=20)
    assert said(response) == [("reasoning", "aaa"), ("message", "aa")]
    assert reading(echo, "vllm:num_preemptions_total") == before


def test_a_beam_search_cannot_have_one(echo):
    options = {"prompt": "a", "use_beam_search": True, "thinking_token_budget": 1}
    assert refused_field(echo, **options) == "thinking_token_budget"
