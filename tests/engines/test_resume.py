"""An answer is the same whether or not its worker dies on the way."""

import json

import pytest

from tests.support.asking import ask, ask_streamed, ask_whole, leaves
from tests.support.interrupting import ask_through
from tests.support.server import Server, wait_for
from tests.support.smollm import KIWI, force

STORY = {"prompt": "Once upon a time", "max_tokens": 30, "ignore_eos": True}
ESSAY = {"messages": [{"role": "user", "content": "Describe a river."}], "max_tokens": 30}
LONG_VALUE = {"const": "a value so long that the worker dies in the middle of it, " * 2}
FORM = {"type": "object", "properties": {"note": LONG_VALUE}, "required": ["note"]}
STREAMED = [
    STORY,
    {**ESSAY, "min_tokens": 30},
    {**STORY, "temperature": 1, "seed": 7},
    {**STORY, "temperature": 0.8, "top_p": 0.9, "top_k": 40, "seed": 8, "n": 2},
    {**STORY, "presence_penalty": 1.5},
    {**STORY, "frequency_penalty": 2, "logit_bias": {str(KIWI): 40}},
    {**STORY, "repetition_penalty": 1.4},
    {**STORY, "temperature": 1, "seed": 9, "frequency_penalty": 1, "logprobs": 2},
    {**STORY, "echo": True, "logprobs": 1},
    {**ESSAY, "min_tokens": 30, "logprobs": True, "top_logprobs": 2},
    {**ESSAY, "max_tokens": 99, "structured_outputs": {"json": FORM}},
    {**ESSAY, "structured_outputs": {"regex": "1: [a-z]{3}(, [0-9][a-z]){30}"}},
    {**ESSAY, "temperature": 1, "seed": 3, "structured_outputs": {"regex": "([0-9][A-Z]){30}"}},
    # In these three, nearly every seam is inside a character, a stop string or a call.
    {**ESSAY, "structured_outputs": {"regex": "(🦉){12}"}},
    {**STORY, "max_tokens": 40, "stop": [" kiwi" * 30], **force(KIWI)},
    {
        **ESSAY,
        "max_tokens": 99,
        "tools": [{"type": "function", "function": {"name": "note", "parameters": FORM}}],
        "tool_choice": "required",
        "parallel_tool_calls": False,
    },
]
WHOLE = [
    {**STORY, "temperature": 1, "seed": 4, "presence_penalty": 1, "n": 2, "logprobs": 1},
    {**STORY, "temperature": 1, "seed": 5, "best_of": 2},
    {**STORY, "max_tokens": 24, "use_beam_search": True, "n": 2},
]


def test_sixteen_streams_of_every_kind_equal_an_undisturbed_run(smollm):
    [(_, restarts)] = smollm.replicas
    expected = ask_through(None, smollm, STREAMED, WHOLE)
    answers = ask_through(smollm.worker.kill, smollm, STREAMED, WHOLE, after=8)
    assert smollm.replicas == [("ready", restarts + 1)]
    for answer, undisturbed in zip(answers, expected, strict=True):
        assert answer == undisturbed
        logprobs = [leaves([c.logprobs for c in a.choices]) for a in (answer, undisturbed)]
        assert logprobs[0] == pytest.approx(logprobs[1], abs=1e-3)


def test_a_long_prefill_is_no_stall(smollm):
    replicas = smollm.replicas
    assert ask_whole(smollm, prompt=[KIWI] * 3000, max_tokens=1).usage["completion_tokens"] == 1
    assert smollm.replicas == replicas


@pytest.fixture(scope="module")
def seams():
    with Server("echo") as server:
        yield server.wait_until_ready()


def ask_with_seam(server, before, **options):
    """Both modes, each through a death just after the bytes `before` have been made."""
    [(_, restarts)] = server.replicas
    answer = ask(server, cache_salt=f"die at {len(before)}", **options)
    wait_for(lambda: server.replicas == [("ready", restarts + 2)])
    assert answer == ask_streamed(server, **options)
    return answer.only


@pytest.mark.parametrize("cut", [1, 2, 3])
def test_a_seam_inside_a_character(seams, cut):
    choice = ask_with_seam(seams, b"a" + "🦉".encode()[:cut], prompt="a🦉b", max_tokens=6)
    assert choice.text == "a🦉b"


@pytest.mark.parametrize(("stop", "text"), [("STOP", "go "), ("STAY", "go STOP!")])
def test_a_seam_inside_what_may_be_a_stop_string(seams, stop, text):
    assert ask_with_seam(seams, b"go ST", prompt="go STOP!", max_tokens=8, stop=stop).text == text


CALL = '<think>Hm.</think>So.<tool_call>{"name": "look", "arguments": {"at": "雪"}}</tool_call>'


@pytest.mark.parametrize("inside", ["</th", "<tool_", '"lo', '{"at', "</tool"])
def test_a_seam_inside_reasoning_or_a_tool_call(seams, inside):
    choice = ask_with_seam(
        seams,
        CALL[: CALL.index(inside) + len(inside)].encode(),
        messages=[{"role": "user", "content": CALL}],
        tools=[{"type": "function", "function": {"name": "look"}}],
        max_tokens=len(CALL.encode()),
    )
    [(name, arguments)] = choice.calls
    assert (choice.reasoning, choice.text) == ("Hm.", "So.")
    assert (name, json.loads(arguments)) == ("look", {"at": "雪"})
