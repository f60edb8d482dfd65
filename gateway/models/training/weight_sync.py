"""Leads one model through a trainer's updates and pauses.

An update is first written to a copy, while the replicas still have the earlier weights whole. Only
when it ends do they stop, and load the copy.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from enum import StrEnum, auto
from typing import Literal

from msgspec import Struct, field

from gateway import log
from gateway.models.training.group import GONE, GroupState, TrainerGroup
from gateway.models.training.loader import WeightLoader, new_version
from gateway.scheduler.dispatcher import Dispatcher
from gateway.scheduler.job import Job
from gateway.supervisor.client import SupervisorClient
from gateway.workers.replica_set import ReplicaSet
from shared.capabilities import Trainable
from shared.errors import ErrorCode, RequestError
from shared.weight_sync import (
    Commit,
    Describe,
    Join,
    Leave,
    Receive,
    Received,
    TensorSpec,
    WeightVersion,
)

POLL_SECONDS = 0.02
# A command has several waits, each up to the timeout. A process that takes longer is replaced.
WAITS_PER_COMMAND = 3
SPARE_SECONDS = 10

TRAINED_JOBS = "jobs of the trained model"  # a gauge

PauseMode = Literal["abort", "wait", "keep"]


class Phase(StrEnum):
    """Of an update through a group."""

    NONE = auto()
    BEGUN = auto()
    DRAFTED = auto()  # the receiver has been told of tensors


class TrainingState(Struct):
    """It passes from each front to the next."""

    latest: WeightVersion | None = None
    count: int = 0
    pause: PauseMode | None = None
    phase: Phase = Phase.NONE
    breakage: str | None = None  # why the last update was thrown away, until another begins
    group: GroupState = field(default_factory=GroupState)


class WeightSync:
    def __init__(
        self,
        model: str,
        replicas: ReplicaSet,
        dispatcher: Dispatcher,
        supervisor: SupervisorClient,
        timeout: float,
    ) -> None:
        self.on_change: Callable[[], object] = bool  # for a change that the next front must know
        self.timeout = timeout
        self._state = TrainingState()
        self._replicas = replicas
        self._supervisor = supervisor
        self._dispatcher = dispatcher
        self._updates = dispatcher.updates
        seconds = WAITS_PER_COMMAND * timeout + SPARE_SECONDS
        self._group = TrainerGroup(model, supervisor, seconds)
        self._loader = WeightLoader(replicas, dispatcher, supervisor, seconds)
        self._lock = asyncio.Lock()
        self._collective: asyncio.Task[None] | None = None
        self._silence: asyncio.TimerHandle | None = None  # until it ends, new requests wait

    @property
    def trainable(self) -> Trainable:
        engine = self._dispatcher.capabilities or self._dispatcher.require_engine()
        assert engine.trainable
        return engine.trainable

    @property
    def is_paused(self) -> bool:
        return self._state.pause is not None

    async def join(self, join: Join) -> None:
        """A trainer takes the place of any earlier one. `outcome` tells whether it came."""
        async with self._turn():
            self._group.check_address(join)
            self._end()
            await self._group.restart("the trainer has yet to join")
            self._group.state.port, self._group.state.absence = join.port, None
            self._collective = asyncio.create_task(self._join(await self._group.send(join)))

    async def outcome(self) -> TrainingState:
        """TRL 0.21 enters a collective only after its call is answered, so none waits for one."""
        async with self._turn():
            return self.save()

    async def begin(self) -> None:
        async with self._turn():
            self._state.phase, self._state.breakage = Phase.BEGUN, None
            self._hold_for_trainer()

    async def receive(self, tensors: list[TensorSpec], sender: int, fault: str | None) -> None:
        """With a `fault`, they are taken so that the trainer does not hang, and thrown away."""
        async with self._turn():
            is_first = self._state.phase is not Phase.DRAFTED
            self._state.phase = Phase.DRAFTED
            self._hold_for_trainer()
            self.on_change()
            command = Receive(tensors, sender, self._updates.latest_id, is_first, bool(fault))
            answer = await self._group.send(command)
            self._collective = asyncio.create_task(self._receive(answer, is_first, fault))

    async def finish(self, label: str | None = None, may_be_part: bool = True) -> bool:
        """Whether there was an update to end. One that has been thrown away raises."""
        async with self._turn():
            if has_draft := self._state.phase is Phase.DRAFTED:
                await self._commit(new_version(self._label(label)), may_be_part)
            self._end(breakage := self._state.breakage)
            if breakage:
                message = f"The update was not applied, as {breakage}. Send it again."
                raise RequestError(ErrorCode.WEIGHTS_STALE, message)
            return has_draft

    async def leave(self) -> None:
        async with self._turn():
            if not self._group.state.absence:
                await self._group.ask(Leave())
                self._group.state.absence = "the trainer has left its group"
            self._stop_holding()

    async def load_checkpoint(self, source: str, label: str | None) -> None:
        async with self._turn():
            if self._state.phase is not Phase.NONE:
                self._break_off("a checkpoint came before its end")
            await self._wait_until(lambda: self._loader.workers or self._replicas.failure)
            await self._switch_to(await self._loader.copy_checkpoint(source, self._label(label)))

    async def reset_caches(self) -> bool:
        return await self._loader.reset_caches()

    async def pause(self, mode: PauseMode) -> None:
        """Only an answer that says which weights made it is kept or cut short. Others finish."""

        def can_stop(job: Job) -> bool:
            is_wanted = mode == "keep" or (mode == "abort" and not job.tenant_usage.is_bulk)
            return is_wanted and job.source.progress.tells_versions

        async with self._turn():
            await self._stop_jobs(can_stop)
            if mode == "abort":
                jobs = [job for job in self._updates.begun if can_stop(job) and job.prepared]
                self._dispatcher.cut_short(jobs)
            self._state.pause = mode

    async def resume(self) -> None:
        async with self._turn():
            self._state.pause = None

    # For the fronts before and after this one.

    def save(self) -> TrainingState:
        self._state.latest, self._state.group = self._updates.latest, self._group.state
        return self._state

    def restore(self, state: TrainingState) -> None:
        """Until now it could not know which weights the workers should have."""
        self._state, self._group.state = state, state.group
        self._updates.on_stale = self._loader.load_where_stale
        self._updates.switch_to(state.latest)
        if state.phase is not Phase.NONE:
            self._hold_for_trainer()
        self._set_dispatch()

    async def release(self) -> None:
        """Its own requests finish on the weights that they have, before the next update."""
        await self._wait_until(lambda: not (self._lock.locked() or self._updates.holds_jobs))
        async with self._turn():
            self._stop_holding()
        self._updates.open()

    @contextlib.asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        async with self._lock:
            try:
                if collective := self._collective:
                    self._collective = None
                    await collective
                yield
            finally:
                self._set_dispatch()

    def _set_dispatch(self) -> None:
        self.on_change()
        if self._supervisor.is_released:
            return
        if self._state.pause:
            self._updates.hold()
        elif self._silence:
            self._updates.drain()
        else:
            self._updates.open()

    def _hold_for_trainer(self) -> None:
        """A request that comes during an update waits for its weights, unless the trainer dies."""

        def give_up() -> None:
            self._silence = None
            if not self._lock.locked():
                self._set_dispatch()

        self._stop_holding()
        self._silence = asyncio.get_running_loop().call_later(self.timeout, give_up)

    def _stop_holding(self) -> None:
        if self._silence:
            self._silence.cancel()
        self._silence = None

    def _end(self, breakage: str | None = None) -> None:
        self._state.phase, self._state.breakage = Phase.NONE, breakage
        self._stop_holding()

    def _label(self, label: str | None) -> str:
        return label or str(self._state.count + 1)

    async def _join(self, answer: Awaitable[Received]) -> None:
        if trouble := (await answer).trouble:
            self._group.state.absence = f"the trainer could not join ({trouble})"
            log.warning("There is no trainer's group, as %s", self._group.state.absence)
            self.on_change()

    async def _receive(
        self, answer: Awaitable[Received], is_first: bool, fault: str | None
    ) -> None:
        received = await answer
        if received.has_left:
            self._group.state.absence = f"its group has ended ({received.trouble})"
        if is_first and received.has_left and received is not GONE:
            log.warning("The trainer's weights did not arrive: %s", received.trouble)
            self._end()  # the trainer has seen its first broadcast fail
        elif fault or received.trouble:
            self._break_off(fault or f"its tensors were not taken ({received.trouble})")
        else:
            self._hold_for_trainer()
        self._set_dispatch()

    def _break_off(self, breakage: str) -> None:
        log.warning("A weight update is thrown away, as %s", breakage)
        self._end(breakage)

    async def _commit(self, version: WeightVersion, may_be_part: bool) -> None:
        draft, tensors = await self._group.ask(Describe()), self.trainable.tensors
        missing, commit = (
            tensors.missing_from(draft.names),
            Commit(version.id, self._updates.latest_id),
        )
        if not draft.names:
            self._break_off(draft.trouble or "its tensors did not arrive")
        elif missing and not (may_be_part and tensors.takes_parts):
            self._break_off(f"it lacks {len(missing)} tensors, such as {min(missing)}")
        elif trouble := (await self._group.ask(commit)).trouble:
            self._break_off(f"no copy of it can be kept ({trouble})")
        else:
            await self._switch_to(version)

    async def _switch_to(self, version: WeightVersion) -> None:
        await self._stop_jobs(lambda job: False)
        self._state.count += 1
        self._updates.switch_to(version, keeps_answers=self._state.pause == "keep")
        self._end()
        self.on_change()
        await self._loader.until_loaded()

    async def _stop_jobs(self, can_stop: Callable[[Job], bool]) -> None:
        """A front from before a reload may still have answers on the same workers."""

        def have_ended() -> bool:
            own = () if self._state.pause else self._updates.begun
            return all(map(can_stop, own)) and not supervisor.held_by_predecessors(TRAINED_JOBS)

        supervisor = self._supervisor
        if not self._state.pause:
            self._updates.drain()
        await self._wait_until(have_ended)
        if supervisor.held_by_predecessors(TRAINED_JOBS):
            supervisor.end_predecessors()
            await supervisor.until_predecessors_free(TRAINED_JOBS)
        self._updates.hold()

    async def _wait_until(self, condition: Callable[[], object]) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self.timeout):
                while not condition():  # noqa: ASYNC110
                    await asyncio.sleep(POLL_SECONDS)
