"""One rank of the locked vLLM, with the V2 model runner and async scheduling."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support.asking import HELLO, ask, ask_whole, leaves
from tests.support.readings import reading
from tests.support.seamed_engines import SEAMED, SEAMED_VLLM
from tests.support.server import Server, wait_for
from tests.support.stateful import END_OF_THINKING, NOTE, STATEFUL, STORY, THINKING, A
from tests.support.tiny_model import byte_tokenizer, greedy

SLOTS = 8
FLEX = {"service_tier": "flex", "ignore_eos": True}
PREEMPTIONS = "vllm:num_preemptions_total"
STARTED = "vllm:time_to_first_token_seconds_count"


@pytest.fixture(scope="module")
def v2(vllm_v2, tiny):
    flags = ["--dtype", "float32", "--max-num-seqs", SLOTS, "--max-model-len", "1000"]
    flags += ["--num-gpu-blocks-override", "10", "--block-size", "128"]
    flags += ["--enable-auto-tool-choice", "--tool-call-parser=hermes"]
    flags += ["--reasoning-parser=deepseek_r1"]
    with Server(tiny.folder, *flags, engine=SEAMED_VLLM, vllm=vllm_v2) as server:
        yield server.wait_until_ready()


def test_it_is_the_runner_of_a_gpu(v2):
    assert "V2 model runner, with async scheduling on" in v2.log


def test_a_chat_equals_transformers(v2, tiny):
    prompt = byte_tokenizer().apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    answer = ask(v2, max_tokens=12, return_token_ids=True)
    assert answer.only.token_ids == greedy(tiny.model, prompt, 12)


def test_requests_that_share_steps_get_their_own_logprobs(v2, tiny):
    def ask_for(count):
        options = {"prompt": [count or 9] * 5, "max_tokens": 8, "return_token_ids": True}
        return ask_whole(v2, **options, logprobs=count, return_tokens_as_token_ids=True).only

    with ThreadPoolExecutor() as clients:
        choices = dict(zip(counts := [None, 1, 5, 3], clients.map(ask_for, counts), strict=True))
    assert choices.pop(None).logprobs == {}
    for count, choice in choices.items():
        logits = tiny.model(torch.tensor([[count] * 5 + choice.token_ids])).logits[0, 4:-1]
        values, ids = (part.tolist() for part in logits.log_softmax(-1).topk(count))
        for given, *expected in zip(choice.logprobs["top_logprobs"], ids, values, strict=True):
            top = {f"token_id:{token}": value for token, value in zip(*expected, strict=True)}
            assert given == pytest.approx(top, abs=1e-3)


def test_the_logprobs_of_a_prompt(v2, tiny):
    ids = torch.tensor([list(b"A mill wheel")])
    expected = tiny.model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]
    choice = ask(v2, prompt="A mill wheel", echo=True, logprobs=0, max_tokens=0).only
    assert choice.logprobs["token_logprobs"][1:] == pytest.approx(expected.tolist(), abs=1e-3)


@pytest.mark.parametrize(
    ("constraint", "allowed"),
    [
        ({"regex": "[ab]-🦉"}, "[ab]-🦉"),
        ({"choice": ["né", "no"]}, "né|no"),
        ({"grammar": 'root ::= "go " ("up" | "on")'}, "go (up|on)"),
        ({"json": {"type": "integer", "multipleOf": 7, "minimum": 8, "maximum": 22}}, "14|21"),
    ],
)
def test_a_grammar_holds(v2, constraint, allowed):
    choice = ask_whole(v2, prompt="A", temperature=1, structured_outputs=constraint).only
    assert (bool(re.fullmatch(allowed, choice.text)), choice.finish_reason) == (True, "stop")


@pytest.mark.parametrize("seams", [{}, SEAMED], ids=["whole", "resumed"])
def test_a_grammar_waits_for_the_reasoning(v2, seams):
    # The penalty wears the bias for "a" down, until the reasoning ends.
    options = {"logit_bias": {A: 100, END_OF_THINKING: 88}, "frequency_penalty": 2, **seams}
    options |= {"messages": THINKING, "continue_final_message": True, "max_tokens": 50}
    choice = ask_whole(v2, **options, structured_outputs={"json": NOTE["properties"]["a"]}).only
    assert re.fullmatch("a+", choice.reasoning)
    assert json.loads(choice.text) == NOTE["properties"]["a"]["const"]


def test_every_kind_of_state_is_resumed_at_every_step(v2):
    """test_doctor.py has a real kill."""

    def answers(seams):
        bodies = [body | seams | {"return_token_ids": True} for body in STATEFUL.values()]
        with ThreadPoolExecutor(len(bodies)) as clients:
            return list(clients.map(lambda body: ask_whole(v2, **body), bodies))

    resumed, whole = answers(SEAMED), answers({})
    assert resumed == whole
    logprobs = [leaves([a.only.logprobs for a in run]) for run in (resumed, whole)]
    assert logprobs[0] == pytest.approx(logprobs[1], abs=1e-3)


def test_interactive_requests_take_slots_from_bulk_work_which_ends_undisturbed(v2):
    bulk = {**STORY, **FLEX, "temperature": 1, "seed": 1, "n": SLOTS, "max_tokens": 12}
    expected, preemptions = ask_whole(v2, **bulk), reading(v2, PREEMPTIONS)
    made = reading(v2, "vllm:generation_tokens_total")
    with ThreadPoolExecutor() as clients:
        answer = clients.submit(ask_whole, v2, **bulk)
        wait_for(lambda: reading(v2, "vllm:generation_tokens_total") > made + SLOTS)
        ask_whole(v2, max_tokens=2, n=3)
        assert not answer.done()
    assert answer.result() == expected
    assert reading(v2, PREEMPTIONS) >= preemptions + 2  # one slot may have been spare


def test_an_interactive_request_gets_memory_that_bulk_work_holds(v2):
    options = {"max_tokens": 60, "logit_bias": {A: 100}, **FLEX}
    started, preemptions = reading(v2, STARTED), reading(v2, PREEMPTIONS)
    with ThreadPoolExecutor() as clients:
        bulk = [clients.submit(ask_whole, v2, prompt=[n] * 300, **options) for n in (1, 2)]
        wait_for(lambda: reading(v2, STARTED) == started + 2)
        ask_whole(v2, prompt=[3] * 600, max_tokens=1)
        assert not any(answer.done() for answer in bulk)
    assert [answer.result().only.text for answer in bulk] == ["a" * 60] * 2
    assert reading(v2, PREEMPTIONS) == preemptions + 1
