"""Starts and aborts jobs, and makes their outputs out of an engine's steps. It does no I/O."""

import itertools
import logging
from collections import deque
from typing import NamedTuple, cast

from engine_worker import log
from engine_worker.engines.protocol import Core, Engine, Sampled
from engine_worker.processing.attempt import Attempt, GenerationAttempt
from engine_worker.processing.pooling.vectors import PoolingAttempt
from engine_worker.stepping.sequence import Sequence
from engine_worker.stepping.stepper import CANNOT_START, LocalStepper, Stepper
from shared.control import JOB_BITS
from shared.errors import ErrorCode, Failure, failure_of
from shared.logs import about
from shared.outputs import Output
from shared.wire import Abort, Run

# Each attempt gets a new sequence id, so an engine's late token for an earlier one is unknown.
_seq_ids = itertools.count()

_CANNOT_READ = Failure(ErrorCode.ENGINE_ERROR, "The engine could not read the answer.")


class Start(NamedTuple):
    attempt: Attempt
    sequence: Sequence


# An output is the failure of a job that could not be staged.
LoopCommand = Start | Abort | Output


def stage(engine: Engine, run: Run) -> Start | Output:
    """All of a start that can be done off the loop's thread."""
    seq_id, prepared = next(_seq_ids), run.prepared
    if run.request_id and log.isEnabledFor(logging.DEBUG):
        facts = run.job, run.attempt, len(run.delivered_ids)
        log.debug("Job %d begins attempt %d, after %d tokens", *facts, extra=about(run.request_id))
    try:
        attempt = (PoolingAttempt if prepared.sampling.pooling else GenerationAttempt)(run, engine)
        staged = engine.stage(seq_id, prepared, run.delivered_ids)
    except Exception as error:
        return _failed(run, failure_of(error, log, run.request_id, CANNOT_START))
    length, grammar = len(prepared.prompt_ids) + len(run.delivered_ids), prepared.sampling.grammar
    sequence = Sequence(seq_id, run.priority, staged, length, bool(grammar), run.request_id)
    return Start(attempt, sequence)


def stepper_of(engine: Engine) -> Stepper:
    if process := getattr(engine, "core_process", None):
        return cast(Stepper, process)
    slots, is_speculative = engine.capabilities.max_num_seqs, engine.capabilities.is_speculative
    return LocalStepper(cast(Core, engine), slots, is_speculative)


class EngineLoop:
    def __init__(self, stepper: Stepper) -> None:
        self.stepper = stepper
        self.has_stepped = False  # in the last call of `step`, like the next
        self.is_advancing = False
        self._attempts: dict[int, Attempt] = {}  # by sequence id
        self._seq_ids: dict[int, int] = {}  # by job
        self._outputs: list[Output] = []
        # Jobs, each with the commands that the core must have taken before it is rid of the job.
        # Until then the front must still suspect the job of a crash.
        self._aborted: deque[tuple[int, int]] = deque()

    @property
    def idle(self) -> bool:
        return self.stepper.idle and not (self._outputs or self._aborted)

    @property
    def adapters_in_use(self) -> set[str | None]:
        return {attempt.adapter_key for attempt in self._attempts.values()}

    def take_aborted(self) -> list[int]:
        jobs = []
        while self._aborted and self._aborted[0][1] <= self.stepper.commands_taken:
            jobs.append(self._aborted.popleft()[0])
        return jobs

    def drop_jobs_of(self, front: int) -> None:
        self._drop([job for job in self._seq_ids if job >> JOB_BITS == front])
        self._outputs = [output for output in self._outputs if output.job >> JOB_BITS != front]
        self._aborted = deque(entry for entry in self._aborted if entry[0] >> JOB_BITS != front)

    def handle(self, command: LoopCommand) -> None:
        job = command.attempt.job if isinstance(command, Start) else command.job
        if job in self._seq_ids:
            self._drop([job])
        if isinstance(command, Start):
            self._attempts[command.sequence.seq_id] = command.attempt
            self._seq_ids[job] = command.sequence.seq_id
            self.stepper.start(command.sequence)
        elif isinstance(command, Output):
            self._outputs.append(command)
        else:
            self._aborted.append((job, self.stepper.commands_given))

    def step(self) -> list[Output]:
        results = self.stepper.step()
        self.has_stepped = bool(results)
        self.is_advancing = any(result.is_advancing for result in results)
        for result in results:
            for attempt in filter(None, map(self._forget, result.preempted)):
                self._outputs.append(
                    Output(attempt.job, attempt.attempt, [], "", is_preempted=True)
                )
            for seq_id, failure in result.failures.items():
                if refused := self._forget(seq_id):
                    self._outputs.append(_failed(refused, failure))
            self._read(result.samples)
        outputs, self._outputs = self._outputs, []
        return outputs

    def _read(self, samples: list[Sampled]) -> None:
        finished = []
        for sampled in samples:
            if (attempt := self._attempts.get(sampled.seq_id)) is None:
                continue
            try:
                output = attempt.advance(sampled)
            except Exception as error:
                output = _failed(attempt, failure_of(error, log, attempt.request_id, _CANNOT_READ))
            self._outputs.append(output)
            if output.finish or output.failure or output.is_preempted:
                self._forget(sampled.seq_id)
                if not sampled.ended:
                    finished.append(sampled.seq_id)
        if finished:
            self.stepper.drop(finished)

    def _drop(self, jobs: list[int]) -> None:
        seq_ids = [self._seq_ids[job] for job in jobs]
        for seq_id in seq_ids:
            self._forget(seq_id)
        self.stepper.drop(seq_ids)

    def _forget(self, seq_id: int) -> Attempt | None:
        if attempt := self._attempts.pop(seq_id, None):
            del self._seq_ids[attempt.job]
        return attempt


def _failed(work: Run | Attempt, failure: Failure) -> Output:
    return Output(work.job, work.attempt, [], "", failure=failure)
