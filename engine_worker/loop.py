"""The synchronous add, abort and step loop round an engine. It does no I/O."""

import itertools
import logging

from engine_worker.engines.protocol import Engine
from engine_worker.sequence import Sequence
from shared.errors import ErrorCode, Failure
from shared.wire import Abort, Output, Run

log = logging.getLogger("headrace.worker")


class EngineLoop:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        # Each attempt gets a fresh key, so an engine's late token for an earlier one is unknown.
        self._keys = itertools.count()
        self._sequences: dict[int, Sequence] = {}
        self._key_of_job: dict[int, int] = {}
        self._failed_starts: list[Output] = []

    @property
    def idle(self) -> bool:
        return not self._sequences and not self._failed_starts

    def obey(self, order: Run | Abort) -> None:
        if order.job in self._key_of_job:
            self._engine.abort([self._forget(order.job)])
        if isinstance(order, Run):
            self._start(order)

    def step(self) -> list[Output]:
        outputs, self._failed_starts = self._failed_starts, []
        ended = []
        for sampled in self._engine.step():
            sequence = self._sequences.get(sampled.key)
            if sequence is None:
                continue
            output = sequence.advance(sampled)
            outputs.append(output)
            if output.finish or output.failure:
                ended.append(self._forget(output.job))
        if ended:
            self._engine.abort(ended)
        return outputs

    def _start(self, run: Run) -> None:
        key = next(self._keys)
        try:
            sequence = Sequence(run, self._engine)
            self._engine.add(key, run.plan, run.delivered_ids)
        except Exception:
            log.exception("The engine could not start a request")
            failure = Failure(ErrorCode.ENGINE_ERROR, "The engine could not start the request.")
            self._failed_starts.append(Output(run.job, run.attempt, [], "", failure=failure))
        else:
            self._sequences[key] = sequence
            self._key_of_job[run.job] = key

    def _forget(self, job: int) -> int:
        key = self._key_of_job.pop(job)
        del self._sequences[key]
        return key
