"""The synchronous add, abort and step loop round an engine. It does no I/O."""

import itertools
import logging
import time
from collections.abc import Callable

from engine_worker.engines.protocol import Engine, Memory, Sampled
from engine_worker.pacer import Pacer
from engine_worker.pooling.vectors import Pooled
from engine_worker.seating import Seating, Start
from engine_worker.sequence import Attempt, Sequence
from shared.errors import ErrorCode, Failure
from shared.logs import about
from shared.outputs import Output
from shared.wire import Abort, Forget, Load, Run

log = logging.getLogger("headrace.worker")

# Each attempt gets a fresh key, so an engine's late token for an earlier one is unknown.
_keys = itertools.count()


# An output is the failure of a job that could not be staged.
Order = Start | Abort | Output | Forget


def stage(engine: Engine, run: Run) -> Start | Output:
    """All of a start that can be done off the loop's thread."""
    key = next(_keys)
    if run.request_id and log.isEnabledFor(logging.DEBUG):
        facts = run.job, run.attempt, len(run.delivered_ids)
        log.debug("Job %d begins attempt %d, after %d tokens", *facts, extra=about(run.request_id))
    try:
        attempt = Pooled(run, engine) if run.plan.sampling.pooling else Sequence(run, engine)
        return Start(key, attempt, engine.stage(key, run.plan, run.delivered_ids))
    except Exception:
        return _fault(run, "start the request")


class EngineLoop:
    def __init__(self, engine: Engine, clock: Callable[[], float] = time.monotonic) -> None:
        self.term = 0
        self._engine = engine
        self._clock = clock
        self._seating = Seating(engine.capabilities.max_num_seqs)
        self._pacer = Pacer()
        self._sequences: dict[int, Attempt] = {}  # those in the engine, by key
        self._memory = Memory(0.0)
        self._outputs: list[Output] = []
        self._aborts = 0
        self._blank_steps = 0
        self._reads_bulk = False
        self._last_start: float | None = None  # of the step before, if it left work unfinished

    @property
    def idle(self) -> bool:
        return not (self._seating or self._outputs or self._aborts)

    @property
    def load(self) -> Load:
        return Load(len(self._sequences), self._memory.kv_usage, self._reads_bulk)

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
        if isinstance(order, Forget):
            self._remove(self._seating.clear())
            self._outputs, self._aborts, self.term = [], 0, order.term
            return
        job = order.sequence.job if isinstance(order, Start) else order.job
        if start := self._seating.leave(job):
            self._remove([start])
        if isinstance(order, Start):
            self._seating.join(order)
        elif isinstance(order, Output):
            self._outputs.append(order)
        else:
            self._aborts += 1

    def step(self) -> list[Output]:
        chats_are_about = self._pacer.chats_are_about(self._clock(), self._seating.has_chats)
        self._give_out_slots(keeps_spare=chats_are_about)
        samples = self._run_engine(self._seating.bulk if chats_are_about else [])
        self._read(samples)
        if not self._sequences:
            self._last_start = None
        self._memory = self._engine.memory()
        outputs, self._outputs = self._outputs, []
        self._blank_steps = 0 if outputs or not self._sequences else self._blank_steps + 1
        return outputs

    def _give_out_slots(self, keeps_spare: bool) -> None:
        for_memory = self._seating.give_up_memory() if self._memory.is_short else []
        for_slots, seated = self._seating.rearrange(keeps_spare)
        self._remove(preempted := for_memory + for_slots)
        for _, sequence, _ in preempted:
            self._outputs.append(Output(sequence.job, sequence.attempt, [], "", is_preempted=True))
        for key, sequence, staged in seated:
            try:
                self._engine.add(staged, sequence.rank)
            except Exception:
                self._seating.leave(sequence.job)
                self._outputs.append(_fault(sequence, "start the request"))
            else:
                self._sequences[key] = sequence

    def _run_engine(self, rationed: list[Start]) -> list[Sampled]:
        ration = self._pacer.ration(self._memory.kv_usage) if rationed else None
        readers = [s.rank for s in self._sequences.values() if s.is_reading] if ration else []
        started = self._clock()
        samples = self._engine.step(ration)
        seconds = self._clock() - started
        if any(sampled.token_ids or sampled.vector is not None for sampled in samples):
            # An engine that overlaps its steps may have done this one before it was asked.
            with_last = 0 if self._last_start is None else started + seconds - self._last_start
            self._pacer.note_step(max(seconds, with_last / 2))
        self._last_start = started
        self._reads_bulk = False
        if ration and all(rank.is_bulk for rank in readers):
            self._reads_bulk = bool(readers) and ration.may_start
            unread = self._still_reading(samples) if self._reads_bulk else 0
            self._pacer.adjust(seconds, wanted_more=len(rationed) + unread > ration.tokens)
        return samples

    def _still_reading(self, samples: list[Sampled]) -> int:
        """The tokens of prompts that this step did not finish. Only those can need more of one."""
        answered = {sampled.key for sampled in samples}
        return sum(
            s.length for key, s in self._sequences.items() if s.is_reading and key not in answered
        )

    def _read(self, samples: list[Sampled]) -> None:
        ended = []
        for sampled in samples:
            sequence = self._sequences.get(sampled.key)
            if sequence is None:
                continue
            try:
                output = sequence.advance(sampled)
            except Exception:
                output = _fault(sequence, "read the answer")
            self._outputs.append(output)
            if output.finish or output.failure:
                self._seating.leave(sequence.job)
                del self._sequences[sampled.key]
                ended.append(sampled.key)
        if ended:
            self._engine.abort(ended)

    def _remove(self, starts: list[Start]) -> None:
        for start in starts:
            del self._sequences[start.key]
        if starts:
            self._engine.abort([start.key for start in starts])


def _fault(work: Run | Attempt, deed: str) -> Output:
    log.exception("The engine could not %s", deed, extra=about(work.request_id))
    failure = Failure(ErrorCode.ENGINE_ERROR, f"The engine could not {deed}.")
    return Output(work.job, work.attempt, [], "", failure=failure)
