"""Chats before bulk work inside the loop, on the simulated engine and a clock that it moves."""

import itertools
import time

import pytest

from bench.simulated import SimulatedEngine
from engine_worker.engines.protocol import Memory
from engine_worker.runtime.loop import EngineLoop, stage
from engine_worker.stepping.stepper import LocalStepper
from engine_worker.stepping.token_budget import INTERACTIVE_LINGER_SECONDS, STEP_MULTIPLE
from shared.priority import Priority
from shared.sampling import Sampling
from shared.settings import EngineSettings
from shared.wire import PreparedRequest, Run

STEP_SECONDS = 0.02


class Worker:
    def __init__(self, monkeypatch, slots=32, tokens_per_second=1000):
        flags = f"--max-num-seqs {slots} --step-seconds {STEP_SECONDS} --cache-tokens 0"
        flags += f" --prefill-tokens-per-second {tokens_per_second}"
        self.engine = SimulatedEngine(EngineSettings("simulated", flags=flags.split()))
        self.now, self._jobs = 0.0, itertools.count()
        self.loop = EngineLoop(LocalStepper(self.engine, slots, clock=lambda: self.now))
        monkeypatch.setattr(time, "sleep", self.sleep)

    def sleep(self, seconds):
        self.now += seconds

    def add(self, priority, prompt_tokens=1, max_tokens=10**6):
        prepared = PreparedRequest([1] * prompt_tokens, Sampling(), max_tokens)
        self.loop.handle(
            stage(self.engine, Run(job := next(self._jobs), 1, prepared, [], priority))
        )
        return job

    def overlap_steps(self, monkeypatch):
        """As vLLM does on a GPU: a call starts one step, and waits for the one before it."""
        compute, costs = self.engine.step, []
        monkeypatch.setattr(time, "sleep", costs.append)
        under_way = self.now, []

        def step(budget):
            nonlocal under_way
            (ends, samples), coming = under_way, compute(budget)
            self.now = max(self.now, ends)
            under_way = self.now + costs.pop(), coming
            return samples

        self.engine.step = step

    def have_a_chat(self):
        self.add(Priority.INTERACTIVE, max_tokens=1)
        self.loop.step()

    def step(self):
        """Its length, the jobs that got a token, and those that were preempted."""
        started, outputs = self.now, self.loop.step()
        answered = [output.job for output in outputs if output.token_ids]
        return self.now - started, answered, [o.job for o in outputs if o.is_preempted]


@pytest.mark.parametrize("tokens_per_second", [300, 1000, 5000])
def test_steps_are_short_while_chats_are_about_and_whole_again_after(
    monkeypatch, tokens_per_second
):
    worker = Worker(monkeypatch, tokens_per_second=tokens_per_second)
    worker.have_a_chat()
    for _ in range(20):
        worker.add(Priority.BULK, prompt_tokens=10_000, max_tokens=1)
    *_, last = [worker.step()[0] for _ in range(20)]
    assert last == pytest.approx(STEP_MULTIPLE * STEP_SECONDS, rel=0.05)
    worker.sleep(INTERACTIVE_LINGER_SECONDS)
    assert worker.step()[0] == pytest.approx(STEP_SECONDS + 2048 / tokens_per_second)


def test_a_step_that_ended_during_a_pause_does_not_starve_bulk_work(monkeypatch):
    worker = Worker(monkeypatch)
    worker.overlap_steps(monkeypatch)
    worker.add(Priority.INTERACTIVE)
    for pause in (0, 0, STEP_SECONDS, 0):
        worker.sleep(pause)
        worker.step()
    for _ in range(20):
        worker.add(Priority.BULK, prompt_tokens=10_000, max_tokens=1)
    *_, last = [worker.step()[0] for _ in range(40)]
    assert STEP_MULTIPLE / 2 <= round(last / STEP_SECONDS) <= STEP_MULTIPLE


def test_short_bulk_prompts_earn_no_long_step_for_a_long_one(monkeypatch):
    worker = Worker(monkeypatch)
    worker.have_a_chat()
    for _ in range(30):
        worker.add(Priority.BULK, prompt_tokens=5, max_tokens=1)
        worker.step()
    worker.add(Priority.BULK, prompt_tokens=10_000)
    assert worker.step()[0] <= STEP_MULTIPLE * STEP_SECONDS


def test_a_chats_prompt_has_the_step_to_itself(monkeypatch):
    worker = Worker(monkeypatch)
    answering = worker.add(Priority.BULK)
    worker.add(Priority.BULK, prompt_tokens=10_000)
    worker.step()
    chat = worker.add(Priority.INTERACTIVE, prompt_tokens=50)
    assert worker.step() == (pytest.approx(STEP_SECONDS + 0.05), [chat], [])
    assert not worker.loop.stepper.load.prefills_bulk
    assert worker.step()[1] == [chat, answering]
    assert worker.loop.stepper.load.prefills_bulk


@pytest.mark.parametrize(("slots", "for_bulk"), [(1, 1), (4, 3), (32, 30)])
def test_slots_are_kept_free_only_while_chats_are_about(monkeypatch, slots, for_bulk):
    worker = Worker(monkeypatch, slots)
    worker.have_a_chat()
    for _ in range(40):
        worker.add(Priority.BULK)
    assert len(worker.step()[1]) == for_bulk
    worker.sleep(INTERACTIVE_LINGER_SECONDS)
    assert len(worker.step()[1]) == slots


def test_the_newest_of_the_last_rank_gives_way_and_never_to_its_equal(monkeypatch):
    worker = Worker(monkeypatch, slots=4)
    express_bulk, old, new = (
        worker.add(r) for r in (Priority.EXPRESS_BULK, Priority.BULK, Priority.BULK)
    )
    worker.step()
    chats = [worker.add(Priority.INTERACTIVE) for _ in range(5)]
    assert worker.step()[1:] == (chats[:4], [new, old, express_bulk])
    worker.add(Priority.OVERDUE)
    assert worker.step()[2] == []
    worker.add(Priority.EXPRESS)
    assert worker.step()[2] == [chats[3]]


def test_bulk_work_leaves_memory_free_and_gives_up_more_if_a_chat_needs_it(monkeypatch):
    worker = Worker(monkeypatch)
    worker.have_a_chat()
    first, second = worker.add(Priority.BULK), worker.add(Priority.BULK)
    worker.engine.memory = lambda: Memory(0.95)
    worker.step()
    worker.add(Priority.BULK)
    worker.engine.memory = lambda: Memory(0.95, is_short=True)
    assert worker.step()[1:] == ([first, second], [])
    assert worker.step()[1:] == ([first], [second])
