"""Gives sequences to a core as it has slots for them, and steps it. It does no I/O."""

import time
from collections.abc import Callable
from ctypes import c_double
from typing import NamedTuple, Protocol, cast

from engine_worker import log
from engine_worker.engines.protocol import Core, Memory, Sampled, SpeculativeCore
from engine_worker.stepping.sequence import Sequence
from engine_worker.stepping.slots import SlotAllocator
from engine_worker.stepping.token_budget import BudgetController
from shared.errors import ErrorCode, Failure, failure_of
from shared.wire import Load

CANNOT_START = Failure(ErrorCode.ENGINE_ERROR, "The engine could not start the request.")


class StepResult(NamedTuple):
    samples: list[Sampled]
    preempted: list[int]  # by sequence id, like the next
    failures: dict[int, Failure]
    is_advancing: bool


class Stepper(Protocol):
    """A core's steps, in this process or in another."""

    @property
    def idle(self) -> bool: ...

    @property
    def load(self) -> Load: ...

    @property
    def grace_seconds(self) -> float:
        """What the step in progress may take beyond the usual. Any thread may ask."""

    @property
    def commands_given(self) -> int:
        """The calls of `start` and `drop` so far."""

    @property
    def commands_taken(self) -> int:
        """Those of them that the core has acted on."""

    def start(self, sequence: Sequence) -> None: ...

    def drop(self, seq_ids: list[int]) -> None:
        """Some of them may have ended already."""

    def step(self) -> list[StepResult]:
        """The steps that have ended since the last call. It waits for one, unless it is woken."""

    def wake(self) -> None:
        """Any thread may call it, when there is a command for the one that steps."""

    def end_warm_up(self) -> None: ...


class LocalStepper:
    commands_given = commands_taken = 0  # it acts on each at once

    def __init__(
        self,
        core: Core,
        slots: int,
        is_speculative: bool = False,
        clock: Callable[[], float] = time.monotonic,
        grace: c_double | None = None,
    ) -> None:
        """`grace` is where to keep `grace_seconds`, for another process to read."""
        self._core = core
        self._is_speculative = is_speculative
        self._clock = clock
        self._grace = c_double() if grace is None else grace
        self._slots = SlotAllocator(slots)
        self._budgets = BudgetController()
        self._running: dict[int, Sequence] = {}  # those in the core, by id, like the next
        self._prefilling: dict[int, Sequence] = {}
        self._memory = Memory(0.0)
        self._blank_steps = 0
        self._prefills_bulk = False
        self._last_start: float | None = None  # of the step before, if it left work unfinished

    @property
    def idle(self) -> bool:
        return not self._slots

    @property
    def load(self) -> Load:
        drafts = cast(SpeculativeCore, self._core).drafts() if self._is_speculative else None
        return Load(len(self._running), self._memory.kv_usage, self._prefills_bulk, drafts)

    @property
    def grace_seconds(self) -> float:
        return self._grace.value

    def start(self, sequence: Sequence) -> None:
        self._slots.join(sequence)

    def drop(self, seq_ids: list[int]) -> None:
        self._remove(list(filter(None, map(self._slots.leave, seq_ids))))
        self._memory = self._core.memory()

    def step(self) -> list[StepResult]:
        expects_interactive = self._budgets.expects_interactive(
            self._clock(), self._slots.has_interactive
        )
        preempted, failures = self._give_out_slots(keeps_spare=expects_interactive)
        self._grace.value = sum(s.grace_seconds for s in self._prefilling.values())
        samples = self._run_core(self._slots.bulk if expects_interactive else [])
        self._note(samples)
        self._memory = self._core.memory()
        is_blank = self._running and not (samples or preempted or failures)
        self._blank_steps = self._blank_steps + 1 if is_blank else 0
        return [StepResult(samples, preempted, failures, self._is_advancing())]

    def wake(self) -> None:
        """A step cannot be cut short."""

    def end_warm_up(self) -> None:
        self._budgets.forget_requests()

    def _give_out_slots(self, keeps_spare: bool) -> tuple[list[int], dict[int, Failure]]:
        for_memory = self._slots.give_up_memory() if self._memory.is_short else []
        for_slots, started = self._slots.rearrange(keeps_spare)
        self._remove(preempted := for_memory + for_slots)
        failures = {}
        for sequence in started:
            try:
                self._core.add(sequence.staged, sequence.priority)
            except Exception as error:
                self._slots.leave(sequence.seq_id)
                failure = failure_of(error, log, sequence.request_id, CANNOT_START)
                failures[sequence.seq_id] = failure
            else:
                self._running[sequence.seq_id] = self._prefilling[sequence.seq_id] = sequence
            sequence.staged = None  # the core has taken what it needs
        return [sequence.seq_id for sequence in preempted], failures

    def _run_core(self, budgeted: list[Sequence]) -> list[Sampled]:
        budget = self._budgets.budget(self._memory.kv_usage) if budgeted else None
        started = self._clock()
        samples = [s for s in self._core.step(budget) if s.seq_id in self._running]
        seconds = self._clock() - started
        if any(sampled.token_ids or sampled.vector is not None for sampled in samples):
            # A core that overlaps its steps may have done this one before it was asked.
            with_last = 0 if self._last_start is None else started + seconds - self._last_start
            self._budgets.note_step(max(seconds, with_last / 2))
        self._last_start = started
        self._prefills_bulk = False
        if budget and all(s.priority.is_bulk for s in self._prefilling.values()):
            self._prefills_bulk = bool(self._prefilling) and budget.may_start
            uncomputed = self._unfinished_prefill_tokens(samples) if self._prefills_bulk else 0
            self._budgets.adjust(seconds, wanted_more=len(budgeted) + uncomputed > budget.tokens)
        return samples

    def _unfinished_prefill_tokens(self, samples: list[Sampled]) -> int:
        """The tokens of prompts that this step did not finish. Only those can need more of one."""
        answered = {sampled.seq_id for sampled in samples}
        return sum(s.length for s in self._prefilling.values() if s.seq_id not in answered)

    def _note(self, samples: list[Sampled]) -> None:
        for sampled in samples:
            sequence = self._running[sampled.seq_id]
            sequence.length += len(sampled.token_ids)
            if sequence.is_prefilling:
                sequence.is_prefilling = False
                del self._prefilling[sampled.seq_id]
        ended = [self._slots.leave(sampled.seq_id) for sampled in samples if sampled.ended]
        self._remove(list(filter(None, ended)))

    def _is_advancing(self) -> bool:
        """A step without a token may have been part of a prefill, but prompts come to an end."""
        blanks = self._blank_steps
        return not blanks or blanks <= sum(s.length for s in self._running.values())

    def _remove(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            del self._running[sequence.seq_id]
            self._prefilling.pop(sequence.seq_id, None)
        if sequences:
            self._core.abort([sequence.seq_id for sequence in sequences])
        if not self._running:
            self._last_start = None
