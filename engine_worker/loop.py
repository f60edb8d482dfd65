"""The synchronous add, abort and step loop round an engine. It does no I/O."""

import itertools
import logging
from typing import Any, NamedTuple

from engine_worker.engines.protocol import Engine
from engine_worker.sequence import Sequence
from shared.errors import ErrorCode, Failure
from shared.outputs import Output
from shared.wire import Abort, Run

log = logging.getLogger("headrace.worker")

# Each attempt gets a fresh key, so an engine's late token for an earlier one is unknown.
_keys = itertools.count()


class Start(NamedTuple):
    key: int
    sequence: Sequence
    staged: Any


# An output is the failure of a job that could not be staged.
Order = Start | Abort | Output


def stage(engine: Engine, run: Run) -> Start | Output:
    """All of a start that can be done off the loop's thread."""
    key = next(_keys)
    try:
        return Start(key, Sequence(run, engine), engine.stage(key, run.plan, run.delivered_ids))
    except Exception:
        return _fault(run.job, run.attempt, "start the request")


class EngineLoop:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._sequences: dict[int, Sequence] = {}
        self._key_of_job: dict[int, int] = {}
        self._failed_starts: list[Output] = []
        self._aborts = 0
        self._blank_steps = 0

    @property
    def idle(self) -> bool:
        return not (self._sequences or self._failed_starts or self._aborts)

    @property
    def is_advancing(self) -> bool:
        """A step without a token may have read part of a prompt, but prompts come to an end."""
        blanks = self._blank_steps
        return not blanks or blanks <= sum(s.length for s in self._sequences.values())

    def allowance(self) -> float:
        """Another thread calls this, hence the copy."""
        return sum(sequence.allowance for sequence in list(self._sequences.values()))

    def take_abort_count(self) -> int:
        count, self._aborts = self._aborts, 0
        return count

    def obey(self, order: Order) -> None:
        job = order.sequence.job if isinstance(order, Start) else order.job
        if job in self._key_of_job:
            self._engine.abort([self._forget(job)])
        if isinstance(order, Start):
            self._start(order)
        elif isinstance(order, Output):
            self._failed_starts.append(order)
        else:
            self._aborts += 1

    def step(self) -> list[Output]:
        outputs, self._failed_starts = self._failed_starts, []
        ended = []
        for sampled in self._engine.step():
            sequence = self._sequences.get(sampled.key)
            if sequence is None:
                continue
            try:
                output = sequence.advance(sampled)
            except Exception:
                output = _fault(sequence.job, sequence.attempt, "read the answer")
            outputs.append(output)
            if output.finish or output.failure:
                ended.append(self._forget(output.job))
        if ended:
            self._engine.abort(ended)
        self._blank_steps = 0 if outputs or not self._sequences else self._blank_steps + 1
        return outputs

    def _start(self, start: Start) -> None:
        sequence = start.sequence
        try:
            self._engine.add(start.staged)
        except Exception:
            self._failed_starts.append(_fault(sequence.job, sequence.attempt, "start the request"))
        else:
            self._sequences[start.key] = sequence
            self._key_of_job[sequence.job] = start.key

    def _forget(self, job: int) -> int:
        key = self._key_of_job.pop(job)
        del self._sequences[key]
        return key


def _fault(job: int, attempt: int, deed: str) -> Output:
    log.exception("The engine could not %s", deed)
    failure = Failure(ErrorCode.ENGINE_ERROR, f"The engine could not {deed}.")
    return Output(job, attempt, [], "", failure=failure)
