"""The synchronous add, abort and step loop round an engine. It does no I/O."""

import itertools
import logging
import time
from collections.abc import Callable
from typing import cast

from engine_worker import log
from engine_worker.engines.protocol import Engine, Memory, Sampled, SpeculativeEngine
from engine_worker.processing.attempt import Attempt, GenerationAttempt
from engine_worker.processing.pooling.vectors import PoolingAttempt
from engine_worker.runtime.slots import SlotAllocator, Start
from engine_worker.runtime.token_budget import BudgetController
from shared.control import JOB_BITS
from shared.errors import ErrorCode, Failure, failure_of
from shared.logs import about
from shared.outputs import Output
from shared.wire import Abort, Load, Run

# Each attempt gets a new sequence id, so an engine's late token for an earlier one is unknown.
_seq_ids = itertools.count()

_CANNOT_START = Failure(ErrorCode.ENGINE_ERROR, "The engine could not start the request.")
_CANNOT_READ = Failure(ErrorCode.ENGINE_ERROR, "The engine could not read the answer.")

# An output is the failure of a job that could not be staged.
LoopCommand = Start | Abort | Output


def stage(engine: Engine, run: Run) -> Start | Output:
    """All of a start that can be done off the loop's thread."""
    seq_id = next(_seq_ids)
    if run.request_id and log.isEnabledFor(logging.DEBUG):
        facts = run.job, run.attempt, len(run.delivered_ids)
        log.debug("Job %d begins attempt %d, after %d tokens", *facts, extra=about(run.request_id))
    try:
        kind = PoolingAttempt if run.prepared.sampling.pooling else GenerationAttempt
        return Start(
            seq_id, kind(run, engine), engine.stage(seq_id, run.prepared, run.delivered_ids)
        )
    except Exception as error:
        return _failed(run, error, _CANNOT_START)


class EngineLoop:
    def __init__(self, engine: Engine, clock: Callable[[], float] = time.monotonic) -> None:
        self._engine = engine
        self._clock = clock
        self._slots = SlotAllocator(engine.capabilities.max_num_seqs)
        self._budgets = BudgetController()
        self._sequences: dict[int, Attempt] = {}  # those in the engine, by sequence id
        self._memory = Memory(0.0)
        self._outputs: list[Output] = []
        self._aborted: list[int] = []
        self._blank_steps = 0
        self._prefills_bulk = False
        self._last_start: float | None = None  # of the step before, if it left work unfinished

    @property
    def idle(self) -> bool:
        return not (self._slots or self._outputs or self._aborted)

    @property
    def load(self) -> Load:
        engine = cast(SpeculativeEngine, self._engine)
        drafts = engine.drafts() if engine.capabilities.is_speculative else None
        return Load(len(self._sequences), self._memory.kv_usage, self._prefills_bulk, drafts)

    @property
    def is_advancing(self) -> bool:
        """A step without a token may have been part of a prefill, but prompts come to an end."""
        blanks = self._blank_steps
        return not blanks or blanks <= sum(s.length for s in self._sequences.values())

    @property
    def adapters_in_use(self) -> set[str | None]:
        return self._slots.adapters

    def grace_seconds(self) -> float:
        """Another thread calls this, hence the copy."""
        return sum(sequence.grace_seconds for sequence in list(self._sequences.values()))

    def take_aborted(self) -> list[int]:
        aborted, self._aborted = self._aborted, []
        return aborted

    def drop_jobs_of(self, front: int) -> None:
        jobs = [job for job in self._slots.jobs if job >> JOB_BITS == front]
        self._remove(list(filter(None, map(self._slots.leave, jobs))))
        self._outputs = [output for output in self._outputs if output.job >> JOB_BITS != front]
        self._aborted = [job for job in self._aborted if job >> JOB_BITS != front]

    def handle(self, command: LoopCommand) -> None:
        job = command.sequence.job if isinstance(command, Start) else command.job
        if start := self._slots.leave(job):
            self._remove([start])
        if isinstance(command, Start):
            self._slots.join(command)
        elif isinstance(command, Output):
            self._outputs.append(command)
        else:
            self._aborted.append(job)

    def step(self) -> list[Output]:
        expects_interactive = self._budgets.expects_interactive(
            self._clock(), self._slots.has_interactive
        )
        self._give_out_slots(keeps_spare=expects_interactive)
        samples = self._run_engine(self._slots.bulk if expects_interactive else [])
        self._process(samples)
        if not self._sequences:
            self._last_start = None
        self._memory = self._engine.memory()
        outputs, self._outputs = self._outputs, []
        self._blank_steps = 0 if outputs or not self._sequences else self._blank_steps + 1
        return outputs

    def _give_out_slots(self, keeps_spare: bool) -> None:
        for_memory = self._slots.give_up_memory() if self._memory.is_short else []
        for_slots, started = self._slots.rearrange(keeps_spare)
        self._remove(preempted := for_memory + for_slots)
        for _, sequence, _ in preempted:
            self._outputs.append(Output(sequence.job, sequence.attempt, [], "", is_preempted=True))
        for seq_id, sequence, staged in started:
            try:
                self._engine.add(staged, sequence.priority)
            except Exception as error:
                self._slots.leave(sequence.job)
                self._outputs.append(_failed(sequence, error, _CANNOT_START))
            else:
                self._sequences[seq_id] = sequence

    def _run_engine(self, budgeted: list[Start]) -> list[Sampled]:
        budget = self._budgets.budget(self._memory.kv_usage) if budgeted else None
        prefills = (
            [s.priority for s in self._sequences.values() if s.is_prefilling] if budget else []
        )
        started = self._clock()
        samples = self._engine.step(budget)
        seconds = self._clock() - started
        if any(sampled.token_ids or sampled.vector is not None for sampled in samples):
            # An engine that overlaps its steps may have done this one before it was asked.
            with_last = 0 if self._last_start is None else started + seconds - self._last_start
            self._budgets.note_step(max(seconds, with_last / 2))
        self._last_start = started
        self._prefills_bulk = False
        if budget and all(priority.is_bulk for priority in prefills):
            self._prefills_bulk = bool(prefills) and budget.may_start
            uncomputed = self._unfinished_prefill_tokens(samples) if self._prefills_bulk else 0
            self._budgets.adjust(seconds, wanted_more=len(budgeted) + uncomputed > budget.tokens)
        return samples

    def _unfinished_prefill_tokens(self, samples: list[Sampled]) -> int:
        """The tokens of prompts that this step did not finish. Only those can need more of one."""
        answered = {sampled.seq_id for sampled in samples}
        return sum(
            s.length
            for seq_id, s in self._sequences.items()
            if s.is_prefilling and seq_id not in answered
        )

    def _process(self, samples: list[Sampled]) -> None:
        ended = []
        for sampled in samples:
            sequence = self._sequences.get(sampled.seq_id)
            if sequence is None:
                continue
            try:
                output = sequence.advance(sampled)
            except Exception as error:
                output = _failed(sequence, error, _CANNOT_READ)
            self._outputs.append(output)
            if output.finish or output.failure:
                self._slots.leave(sequence.job)
                del self._sequences[sampled.seq_id]
                ended.append(sampled.seq_id)
        if ended:
            self._engine.abort(ended)

    def _remove(self, starts: list[Start]) -> None:
        for start in starts:
            del self._sequences[start.seq_id]
        if starts:
            self._engine.abort([start.seq_id for start in starts])


def _failed(work: Run | Attempt, error: Exception, fault: Failure) -> Output:
    failure = failure_of(error, log, work.request_id, fault)
    return Output(work.job, work.attempt, [], "", failure=failure)
