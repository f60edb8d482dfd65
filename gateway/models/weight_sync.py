"""Leads one model's workers through a trainer's updates.

The trainer enters each collective only after its call is answered. So a call checks what it can,
starts the collective and returns, and the next call waits for the outcome.
"""

import asyncio
import contextlib
import math
import socket
from collections.abc import AsyncIterator, Callable

from msgspec import Struct

from gateway import log
from gateway.scheduler.dispatcher import Dispatcher
from gateway.scheduler.replica import ReplicaState
from gateway.supervisor.client import SupervisorClient
from gateway.workers.attachment import Attachment
from gateway.workers.replica_set import NO_ENGINE, ReplicaSet
from shared.capabilities import Trainable
from shared.errors import ErrorCode, RequestError, invalid
from shared.weight_sync import Join, Leave, LoadTensor, Receive, ResetCache, SyncCommand, Synced

POLL_SECONDS = 0.02
# A command has several waits, each up to the timeout. A worker that takes longer is replaced.
WAITS_PER_COMMAND = 3
SPARE_SECONDS = 10

TRAINED_JOBS = "jobs of the trained model"  # a gauge

_RESTARTED = "a worker has stopped"


class TrainingState(Struct):
    changed: set[str]
    count: int
    is_open: bool
    workers: dict[int, tuple[str, set[str]]]  # the epoch and the missing tensors of each
    group: list[int]
    port: int


class WeightSync:
    def __init__(
        self,
        replicas: ReplicaSet,
        dispatcher: Dispatcher,
        supervisor: SupervisorClient,
        timeout: float,
    ) -> None:
        self.on_change: Callable[[], object] = bool  # called before a change that `save` must show
        self._replicas = replicas
        self._supervisor = supervisor
        self._dispatcher = dispatcher
        self._updates = dispatcher.updates
        self._timeout = timeout
        self._lock = asyncio.Lock()
        self._group: list[Attachment] = []
        self._port = 0
        self._sizes: dict[str, int] = {}  # of the open update's tensors
        self._why_no_group = "no trainer has joined"
        self._collective: asyncio.Task[None] | None = None
        self._silence: asyncio.TimerHandle | None = None

    @property
    def trainable(self) -> Trainable:
        engine = self._dispatcher.capabilities or self._dispatcher.require_engine()
        assert engine.trainable
        return engine.trainable

    @property
    def is_up(self) -> bool:
        """Whether a trainer could join now. Replicas with old weights are waiting for one."""
        workers = self._workers()
        return bool(workers) and all(workers) and not self._dispatcher.is_closing

    @property
    def world_size(self) -> int:
        """Without the trainer."""
        return len(self.trainable.devices) * len(self._workers())

    async def join(self, host: str, port: int, world_size: int, trainer_gpu: str) -> None:
        """A trainer takes the place of any earlier one."""
        async with self._turn():
            await self._wait_until(lambda: self.is_up or not self._workers())
            if not self.is_up:
                raise RequestError.of(self._dispatcher.trouble or NO_ENGINE)
            if world_size != (right := self.world_size + 1):
                raise invalid("world_size", f"`world_size` must be {right}, with the trainer.")
            workers = self._serving()
            if trainer_gpu and any(trainer_gpu in worker.gpu_uuids for worker in workers):
                field = "client_device_uuid"
                raise invalid(field, f"`{field}` is a GPU of this server. A trainer needs its own.")
            if not (self._group and port == self._port):
                _check_address(host, port)
            await self._break_off("another trainer joined")
            self._port = port
            ranks = len(self.trainable.devices)
            self._group = workers
            firsts = range(0, ranks * len(workers), ranks)
            joins = [Join(host, port, first, world_size, self._timeout) for first in firsts]
            self._collective = asyncio.create_task(self._join(joins))

    async def receive(self, name: str, dtype: str, shape: list[int]) -> None:
        async with self._turn():
            if self._group and not self._updates.is_open:
                self._updates.drain()
                await self._wait_until(lambda: self._is_drained or self._is_broken)
                if self._supervisor.held_by_predecessors(TRAINED_JOBS):
                    self._supervisor.end_predecessors()
                    await self._supervisor.until_predecessors_free(TRAINED_JOBS)
                self._updates.hold()
            if self._is_broken:
                await self._break_off(_RESTARTED)
            if not self._group:
                message = f"Call /init_communicator/ first, as {self._why_no_group}."
                raise RequestError(ErrorCode.CONFLICT, message)
            self._updates.set_abandoned(False)
            self._collective = asyncio.create_task(self._receive(name, Receive(dtype, shape)))

    async def end_update(self) -> None:
        """A trainer that crashes closes too, so after that only a whole model ends an update."""
        async with self._turn():
            if self._group or sum(self._sizes.values()) >= self.trainable.tensors.size:
                await self._end(is_whole=True)

    async def reset_cache(self) -> bool:
        async with self._turn():
            if self._updates.is_open:
                await self._end(is_whole=True)
                return True
            return not _trouble(await self._tell(self._serving(), ResetCache()))

    async def leave(self) -> None:
        async with self._turn():
            await self._leave("the trainer closed its communicator")
            self._updates.set_abandoned(True)

    async def until_between_updates(self) -> None:
        def is_time() -> bool:
            is_busy = self._lock.locked() or (self._collective and not self._collective.done())
            return not is_busy and (not self._updates.is_open or bool(self._updates.obstacle))

        await self._wait_until(is_time)

    def save(self) -> TrainingState:
        """For the next front, which must know which workers have the trainer's weights."""
        workers = {
            worker.status.id: (worker.replica.weights_epoch, worker.replica.missing_tensors)
            for worker in self._serving()
            if worker.replica
        }
        group, updates = [worker.status.id for worker in self._group], self._updates
        return TrainingState(
            updates.changed, updates.count, updates.is_open, workers, group, self._port
        )

    def restore(self, state: TrainingState) -> None:
        serving = {worker.status.id: worker for worker in self._serving()}
        for number, worker in serving.items():
            if replica := worker.replica:
                unknown = replica.weights_epoch, set(state.changed)
                replica.weights_epoch, replica.missing_tensors = state.workers.get(number, unknown)
        self._group = [serving[number] for number in state.group if number in serving]
        self._port = state.port
        self._updates.restore(state.changed, state.count, state.is_open)
        if state.is_open or len(self._group) < len(state.group):
            self._collective = asyncio.create_task(self._break_off("the front was replaced"))

    @contextlib.asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        async with self._lock:
            if collective := self._collective:
                self._collective = None
                await collective
            yield

    @property
    def _is_drained(self) -> bool:
        """A front from before a reload may still have answers on the same workers."""
        return self._updates.is_drained and not self._supervisor.held_by_predecessors(TRAINED_JOBS)

    @property
    def _is_broken(self) -> bool:
        return any(worker.replica is None for worker in self._group)

    def _workers(self) -> list[Attachment | None]:
        return [h.worker for h in self._replicas.handles if h.state is not ReplicaState.FAILED]

    def _serving(self) -> list[Attachment]:
        return list(filter(None, self._workers()))

    async def _join(self, joins: list[Join]) -> None:
        answers = await asyncio.gather(*map(self._command, self._group, joins))
        if trouble := _trouble(answers):
            await self._break_off(f"the trainer could not join ({trouble})")

    async def _receive(self, name: str, command: Receive) -> None:
        self._stop_timing_silence()
        answers = await self._tell(self._group, command)
        # Unless every worker saw it fail, the trainer may take the tensor for delivered.
        if not all(answer and answer.trouble for answer in answers):
            is_news = not self._sizes or name not in self._updates.changed
            self._updates.note_tensor(name, [w.replica for w in self._group if w.replica])
            if is_news:
                self.on_change()
        if trouble := _trouble(answers) or _trouble(
            await self._tell(self._group, LoadTensor(name))
        ):
            await self._break_off(f"{name} did not arrive ({trouble})")
        else:
            self._sizes[name] = math.prod(command.shape)
            loop = asyncio.get_running_loop()
            self._silence = loop.call_later(self._timeout, self._updates.set_abandoned, True)

    async def _break_off(self, reason: str) -> None:
        if self._group or self._updates.is_open:
            log.warning("Leaving the trainer's group, as %s", reason)
        await self._leave(reason)
        await self._end(is_whole=False)

    async def _leave(self, reason: str) -> None:
        if group := self._group:
            self._group, self._why_no_group = [], reason
            await self._tell(group, Leave())

    async def _end(self, is_whole: bool) -> None:
        if not self._updates.is_open:
            return
        self._stop_timing_silence()
        workers = self._serving()
        for worker, answer in zip(workers, await self._tell(workers, ResetCache()), strict=True):
            if answer and answer.trouble:
                log.error("Replacing a worker that cannot empty its cache: %s", answer.trouble)
                await worker.dismiss(answer.trouble)
        self._sizes = {}
        self._updates.end(is_whole)
        self.on_change()

    def _stop_timing_silence(self) -> None:
        if self._silence:
            self._silence.cancel()

    async def _tell(self, workers: list[Attachment], command: SyncCommand) -> list[Synced | None]:
        return await asyncio.gather(*(self._command(worker, command) for worker in workers))

    async def _command(self, worker: Attachment, command: SyncCommand) -> Synced | None:
        return await worker.sync(command, WAITS_PER_COMMAND * self._timeout + SPARE_SECONDS)

    async def _wait_until(self, condition: Callable[[], bool]) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._timeout):
                while not condition():  # noqa: ASYNC110
                    await asyncio.sleep(POLL_SECONDS)


def _trouble(answers: list[Synced | None]) -> str | None:
    return (
        _RESTARTED
        if None in answers
        else next((a.trouble for a in answers if a and a.trouble), None)
    )


def _check_address(host: str, port: int) -> None:
    """A worker would find out only after the trainer had begun to wait for it."""
    try:
        socket.create_server((host, port)).close()
    except OSError as error:
        raise invalid(
            "port", f"The group cannot listen on that `host` and `port`: {error}"
        ) from None
