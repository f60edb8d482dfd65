"""One server's batches. It takes the store only when it has work there, or is asked for it."""

import asyncio
import contextlib
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from gateway import log
from gateway.batches.owner import Owners
from gateway.batches.runner import BatchRunner, TenantBatchLimits
from gateway.config.schema import BatchConfig
from gateway.storage.schema import Batch, Problem, Status
from gateway.storage.store import Store
from gateway.supervisor.client import SupervisorClient
from shared.errors import ErrorCode, RequestError, StartError

SWEEP_SECONDS = 1
POLL_SECONDS = 0.02
HOLDS_BATCHES = "batch store"  # a gauge


class BatchManager:
    def __init__(
        self,
        config: BatchConfig,
        folder: Path,
        is_folder_chosen: bool,
        owners: Owners,
        supervisor: SupervisorClient,
    ) -> None:
        self._config = config
        self._is_folder_chosen = is_folder_chosen
        self._store = Store(folder, config.max_storage_bytes, owners.count)
        self._owners = owners
        self._limits: WeakValueDictionary[str, TenantBatchLimits] = WeakValueDictionary()
        self._runners: dict[str, BatchRunner] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._opening = asyncio.Lock()
        self._failing_rows = asyncio.Lock()  # batches often end together, and each takes memory
        self._is_open = self._is_released = False
        self._supervisor = supervisor
        self._users: set[asyncio.Task[Any]] = set()  # requests that have the store

    async def resume(self) -> None:
        """Carry on with what an earlier server left, or an earlier front."""
        async with self._opening:
            if not self._is_open:
                await self._resume()

    async def _resume(self) -> None:
        await self._supervisor.until_predecessors_free(HOLDS_BATCHES)
        try:
            if not await self._store.exists():
                return
            batches = await self._open()
        except RequestError as error:
            # Every server of one user has the default folder, and most have no use for it.
            if self._is_folder_chosen:
                raise StartError(f"{self._store.folder}: {error}") from None
            log.warning("No files or batches can be served from %s. %s", self._store.folder, error)
            return
        if count := sum(bool(self._limits_for(b)) or self._is_revoked(b) for b in batches):
            log.info("Unfinished batches to carry on with: %d", count)
            self._begin(batches)
        else:
            await self._store.close()

    @property
    def may_hold_store(self) -> bool:
        return self._is_open or self._opening.locked() or bool(self._users)

    async def store(self) -> Store:
        """It stays open until the calling task ends, or calls `done_with_store`."""
        if (user := asyncio.current_task()) and user not in self._users:
            self._users.add(user)
            user.add_done_callback(self._users.discard)
        if not self._is_open:
            async with self._opening:
                if not self._is_open:
                    await self._supervisor.until_predecessors_free(HOLDS_BATCHES)
                    self._begin(await self._open())
        return self._store

    def done_with_store(self) -> None:
        if user := asyncio.current_task():
            self._users.discard(user)

    async def hand_over(self) -> None:
        """Stop the batches now, and let go of the store once no request is using it."""
        self._is_released = True
        await self._stop_running()
        while self._users or self._opening.locked():  # noqa: ASYNC110
            await asyncio.sleep(POLL_SECONDS)
        await self.close()

    async def close(self) -> None:
        """Rows that have ended are stored first. The others run after the next start."""
        await self._stop_running()
        await self._store.close()
        self._is_open = False

    async def create(self, batch: Batch) -> Batch:
        batch = await (await self.store()).add_batch(batch)
        self._run(batch)
        return batch

    async def cancel(self, owner: str | None, batch_id: str) -> Batch:
        batch = await (await self.store()).advance(owner, batch_id, Status.CANCELLING)
        if Status.CANCELLING not in batch.times:
            message = f"The batch is {batch.status}, so it cannot be cancelled."
            raise RequestError(ErrorCode.CONFLICT, message)
        if runner := self._runners.get(batch_id):
            runner.cancel()
        return batch

    async def cancel_revoked(self) -> None:
        """Cancel the batches of keys that have been revoked."""
        for runner in list(self._runners.values()):
            if self._is_revoked(batch := runner.batch) and not batch.is_stopping:
                with contextlib.suppress(RequestError):  # the next sweep tries again
                    await self._store.advance(None, batch.id, Status.CANCELLING)
                    runner.cancel()

    @property
    def unfinished(self) -> list[Batch]:
        return [runner.batch for runner in self._runners.values()]

    def trouble_of(self, batch: Batch) -> Problem | None:
        runner = self._runners.get(batch.id)
        return runner.trouble if runner and not batch.has_ended else None

    async def _stop_running(self) -> None:
        for task in self._tasks:
            if not task.cancelling():  # a second time would cut its last commit short
                task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks)

    async def _open(self) -> list[Batch]:
        await self._store.open()
        await self._sweep()
        return await self._store.unfinished_batches()

    def _begin(self, batches: list[Batch]) -> None:
        self._is_open = True
        self._tasks.add(asyncio.create_task(self._keep_sweeping()))
        for batch in batches:
            self._run(batch)

    def _limits_for(self, batch: Batch) -> TenantBatchLimits | None:
        """On a server with other models, every row would fail."""
        owner = self._owners.find(batch.owner)
        if not (owner and set(batch.models) <= set(owner.models())):
            return None
        return self._limits.setdefault(batch.owner, TenantBatchLimits(owner))

    def _is_revoked(self, batch: Batch) -> bool:
        return self._owners.was_revoked(batch.owner)

    def _run(self, batch: Batch) -> None:
        if self._is_released:
            return
        runner = BatchRunner(
            batch,
            self._store,
            self._limits_for(batch),
            self._config.max_batch_rows,
            self._failing_rows,
        )
        self._runners[batch.id] = runner
        self._tasks.add(task := asyncio.create_task(runner.run()))
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: self._runners.pop(batch.id))

    async def _keep_sweeping(self) -> None:
        while True:
            await self.cancel_revoked()
            await asyncio.sleep(SWEEP_SECONDS)
            await self._sweep()

    async def _sweep(self) -> None:
        with contextlib.suppress(RequestError):  # requests and batches report a failing disk
            await self._store.sweep()
