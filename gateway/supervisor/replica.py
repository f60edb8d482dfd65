"""Keeps one replica supplied with a worker."""

import asyncio
from collections.abc import Callable

from gateway import log
from gateway.scheduler.replica import Replica, ReplicaState
from gateway.supervisor.backoff import Backoff
from gateway.supervisor.worker import Worker
from shared.errors import StartError


class ReplicaSupervisor:
    def __init__(
        self,
        number: int,
        model: str | None,
        new_worker: Callable[[], Worker],
        loading: asyncio.Lock,
        on_change: Callable[[], None],
    ) -> None:
        """`loading` is shared with replicas on the same device, which must load in turn."""
        self.number = number
        self.host: str | None = None
        self.name = f"{number} of {model!r}" if model else str(number)
        self.failure: str | None = None  # once it has given up
        self.restarts = self.deaths = 0
        self._new_worker = new_worker
        self._loading = loading
        self._on_change = on_change
        self._backoff = Backoff()
        self._worker: Worker | None = None  # the last one that was ready
        self._started = asyncio.Event()

    @property
    def worker(self) -> Worker | None:
        """While it serves."""
        return self._worker if self.replica else None

    @property
    def replica(self) -> Replica | None:
        return self._worker.replica if self._worker else None

    @property
    def state(self) -> ReplicaState:
        if self.failure:
            return ReplicaState.FAILED
        if replica := self.replica:
            return replica.state
        return ReplicaState.RESTARTING if self._worker else ReplicaState.LOADING

    async def run(self) -> None:
        while True:
            if worker := self._worker:
                await asyncio.wait([worker.life])
                worker.life.result()
                self.deaths += worker.has_died
                if worker is not self._worker:
                    continue
                delay = self._backoff.after_death(worker.served_seconds, worker.has_finished_a_job)
                await asyncio.sleep(delay)
            await self._start_with_retries(instead_of=worker)

    async def replace(self) -> None:
        """Raises `StartError` if the new worker fails. The old one then stays, if it could."""
        old = self._worker
        if old and old.replica and not old.leaves_room:
            await old.retire(finish_jobs=old.has_other_weights_than_disk)
        new = await self._start(instead_of=old)
        if old:
            await old.retire(finish_jobs=old.is_trained or old.weights_epoch != new.weights_epoch)

    async def _start_with_retries(self, instead_of: Worker | None) -> None:
        while True:
            try:
                await self._start(instead_of)
            except StartError as error:
                if (delay := self._backoff.after_failed_start()) is None:
                    return await self._give_up(str(error))
                log.error("Replica %s will try again in %g s: %s", self.name, delay, error)
                await asyncio.sleep(delay)
            else:
                return None

    async def _give_up(self, reason: str) -> None:
        """Until the operator asks for a restart."""
        self.failure = reason
        self._started.clear()
        self._on_change()
        await self._started.wait()

    async def _start(self, instead_of: Worker | None) -> Worker:
        async with self._loading:
            if self._worker and self._worker is not instead_of:
                return self._worker  # a death and a restart have both asked for one
            worker = self._new_worker()
            await asyncio.wait([worker.ready, worker.life], return_when=asyncio.FIRST_COMPLETED)
            if not worker.ready.done():
                raise StartError(worker.life.result())
            if instead_of:
                self.restarts += 1
                log.info("Replica %s has a new worker", self.name)
            self._worker, self.failure = worker, None
            self._backoff.on_start()
            self._started.set()
            self._on_change()
            return worker
