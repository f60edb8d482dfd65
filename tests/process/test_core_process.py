"""An engine whose core steps in a process of its own, as vLLM's does."""

import os
import signal

import psutil
import pytest

from tests.support.asking import COMPLETIONS, ask
from tests.support.echo_engine import LONG_TO_READ
from tests.support.interrupting import are_whole, ask_through, questions
from tests.support.readings import load
from tests.support.server import is_gone, wait_for

SPLIT = "tests.support.echo_engine:SplitEchoEngine"
ENDLESS = {"prompt": "abc", "max_tokens": 900_000}


@pytest.fixture
def start(launch):
    return lambda *flags: launch("echo", *flags, engine=SPLIT).wait_until_ready()


def core_of(server):
    return psutil.Process(int(server.wait_for_log(r"The core has the pid (\d+)")[1]))


def test_an_answer_ends_at_its_stop_string_though_the_core_runs_ahead(start):
    server = start("--max-num-seqs", "1", "--step-seconds", "0")
    for _ in range(3):  # each needs the slot of the one before
        answer = ask(server, prompt="abcdef", stop="de", max_tokens=900_000)
        assert (answer.only.text, answer.usage["completion_tokens"]) == ("abc", 5)
    assert core_of(server).parent() == server.worker


def test_a_fault_in_the_core_that_is_one_requests_is_its_own(start):
    server = start()
    with server.stream(COMPLETIONS, ENDLESS) as bystander:
        for prompt in ("fault in add", "give up"):
            reply = server.http.post(COMPLETIONS, json={"prompt": prompt})
            assert (reply.status_code, reply.json()["error"]["code"]) == (500, "engine_error")
        assert all("choices" in next(bystander) for _ in range(20))
    wait_for(lambda: load(server) == (0, 0))


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGTERM, signal.SIGSEGV, signal.SIGSTOP])
@pytest.mark.parametrize("victim", ["core", "worker"])
def test_either_process_takes_the_other_with_it_and_no_answer_is_lost(start, victim, fault):
    server = start("--stall-timeout", "3")
    pair = {"core": core_of(server), "worker": server.worker}
    assert are_whole(ask_through(lambda: pair[victim].send_signal(fault), server, questions(4)))
    assert all(map(is_gone, pair.values()))
    if fault in (signal.SIGKILL, signal.SIGSEGV):
        for name in {"worker", victim}:  # the supervisor tells of the worker in either case
            server.wait_for_log(f"process {pair[name].pid} ended with signal {int(fault)}")


@pytest.mark.parametrize("prompt", ["fault in step", "abort in step", "stuck in step"])
def test_a_request_that_ends_the_core_is_found_out(start, prompt):
    server = start("--stall-timeout", "3")
    reply = server.http.post(COMPLETIONS, json={"prompt": prompt})
    assert reply.json()["error"]["code"] == "poison_request"
    assert ask(server, max_tokens=5).only.text == "Hello"
    assert "echo_engine.py" in server.log or prompt == "abort in step"  # its own stack


def test_a_long_prefill_is_no_stall_even_after_its_client_has_left(start):
    server = start("--stall-timeout", "2")
    with server.stream(COMPLETIONS, {"prompt": LONG_TO_READ, "max_tokens": 1}):
        core = core_of(server)
        wait_for(lambda: sum(core.cpu_times()[:2]) > 0.3)
    assert ask(server, max_tokens=5).only.text == "Hello"
    assert not is_gone(core)


def test_a_core_that_cannot_load_says_why(launch):
    server = launch("echo", "--fail-if", os.devnull, engine=SPLIT)
    assert "cannot load 'echo': the weights are gone" in server.fatal_error()
