"""Leads one model's workers through a trainer's updates.

The trainer enters each collective only after its call is answered. So a call checks what it can,
starts the collective and returns, and the next call waits for the outcome.
"""

import asyncio
import contextlib
import math
import socket
from collections.abc import AsyncIterator, Callable

from gateway import log
from gateway.scheduler.dispatcher import Dispatcher
from gateway.supervisor.pool import NO_ENGINE, Pool
from gateway.supervisor.worker import Worker
from shared.capabilities import Trainable
from shared.errors import ErrorCode, RequestError, invalid
from shared.weight_sync import Join, Leave, LoadTensor, Receive, ResetCache, SyncCommand, Synced

POLL_SECONDS = 0.02
# A command has several waits, each up to the timeout. A worker that takes longer is replaced.
WAITS_PER_COMMAND = 3
SPARE_SECONDS = 10

_RESTARTED = "a worker has stopped"


class WeightSync:
    def __init__(self, pool: Pool, dispatcher: Dispatcher, timeout: float) -> None:
        self._pool = pool
        self._dispatcher = dispatcher
        self._updates = dispatcher.updates
        self._timeout = timeout
        self._lock = asyncio.Lock()
        self._group: list[Worker] = []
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
                await self._wait_until(lambda: self._updates.is_drained or self._is_broken)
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

    @contextlib.asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        async with self._lock:
            if collective := self._collective:
                self._collective = None
                await collective
            yield

    @property
    def _is_broken(self) -> bool:
        return any(worker.replica is None for worker in self._group)

    def _workers(self) -> list[Worker | None]:
        return [
            supervisor.worker for supervisor in self._pool.supervisors if not supervisor.failure
        ]

    def _serving(self) -> list[Worker]:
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
            self._updates.note_tensor(name, [w.replica for w in self._group if w.replica])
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
                await worker.retire(finish_jobs=False)
        self._sizes = {}
        self._updates.end(is_whole)

    def _stop_timing_silence(self) -> None:
        if self._silence:
            self._silence.cancel()

    async def _tell(self, workers: list[Worker], command: SyncCommand) -> list[Synced | None]:
        return await asyncio.gather(*(self._command(worker, command) for worker in workers))

    async def _command(self, worker: Worker, command: SyncCommand) -> Synced | None:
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
