"""Chats beside bulk work, on each real engine. Order is judged by tokens, never by the clock."""

from concurrent.futures import ThreadPoolExecutor

from tests.support.asking import COMPLETIONS, ask_whole
from tests.support.readings import load, reading
from tests.support.server import wait_for
from tests.support.smollm import KIWI, SLOTS, force

FLEX = {"service_tier": "flex", "ignore_eos": True}
PREEMPTIONS = "vllm:num_preemptions_total"


def test_chats_preempt_bulk_answers_which_end_as_if_undisturbed(server):
    kinds = [{}, {"temperature": 1, "seed": 7}, {"frequency_penalty": 1}, {"logprobs": 1}]
    bodies = [{"prompt": "Once upon", "max_tokens": 200, **FLEX, **kind} for kind in kinds[:SLOTS]]
    expected = [ask_whole(server, **body).only.text for body in bodies]
    before, made = reading(server, PREEMPTIONS), reading(server, "vllm:generation_tokens_total")
    with ThreadPoolExecutor(len(bodies)) as pool:
        bulk = [pool.submit(ask_whole, server, **body) for body in bodies]
        wait_for(lambda: reading(server, "vllm:num_requests_running") >= len(bodies) - 1)
        wait_for(lambda: reading(server, "vllm:generation_tokens_total") > made + 20)
        # The first choice starts before the others, and must not be over when they come.
        chat = ask_whole(server, max_tokens=40, n=SLOTS, **force(KIWI))
        assert not any(answer.done() for answer in bulk)
        assert [answer.result().only.text for answer in bulk] == expected
    assert {choice.text for choice in chat.choices} == {" kiwi" * 40}
    assert reading(server, PREEMPTIONS) >= before + len(bodies) - 1  # one slot may have been spare


def test_a_chat_is_answered_while_a_long_bulk_prompt_is_still_being_read(smollm):
    ask_whole(smollm, max_tokens=1)  # chats are about
    with smollm.send_raw(COMPLETIONS, {"prompt": list(range(1000, 5000)), **FLEX}):
        wait_for(lambda: load(smollm) == (1, 0))
        # Unrationed, either engine would have read the prompt in this many steps.
        assert ask_whole(smollm, max_tokens=9, **force(KIWI)).only.text == " kiwi" * 9
        assert reading(smollm, "headrace_queue_tokens", class_="bulk") == 4000
    wait_for(lambda: load(smollm) == (0, 0))
