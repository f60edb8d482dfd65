"""One server's batches. It takes the store only when it has work there, or is asked for it."""

import asyncio
import contextlib
from collections.abc import Mapping
from pathlib import Path

from gateway import log
from gateway.batches.owner import Owner
from gateway.batches.runner import BatchRunner, TenantBatchLimits
from gateway.config.schema import BatchConfig
from gateway.storage.schema import Batch, Problem, Status
from gateway.storage.store import Store
from shared.errors import ErrorCode, RequestError, StartError

SWEEP_SECONDS = 1


class BatchManager:
    def __init__(
        self, config: BatchConfig, folder: Path, is_folder_chosen: bool, owners: Mapping[str, Owner]
    ) -> None:
        self._config = config
        self._is_folder_chosen = is_folder_chosen
        self._store = Store(folder, config.max_storage_bytes, len(owners))
        self._limits = {name: TenantBatchLimits(owner) for name, owner in owners.items()}
        self._runners: dict[str, BatchRunner] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._opening = asyncio.Lock()
        self._failing_rows = asyncio.Lock()  # batches often end together, and each takes memory
        self._is_open = False

    async def resume(self) -> None:
        """Carry on with what an earlier server left."""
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
        if count := sum(self._limits_for(batch) is not None for batch in batches):
            log.info("Unfinished batches to carry on with: %d", count)
            self._begin(batches)
        else:
            await self._store.close()

    async def store(self) -> Store:
        if not self._is_open:
            async with self._opening:
                if not self._is_open:
                    self._begin(await self._open())
        return self._store

    async def close(self) -> None:
        """Rows that have ended are stored first. The others run after the next start."""
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._store.close()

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

    @property
    def unfinished(self) -> list[Batch]:
        return [runner.batch for runner in self._runners.values()]

    def trouble_of(self, batch: Batch) -> Problem | None:
        runner = self._runners.get(batch.id)
        return runner.trouble if runner and not batch.has_ended else None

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
        limits = self._limits.get(batch.owner)
        return limits if limits and set(batch.models) <= set(limits.owner.models()) else None

    def _run(self, batch: Batch) -> None:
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
            await asyncio.sleep(SWEEP_SECONDS)
            await self._sweep()

    async def _sweep(self) -> None:
        with contextlib.suppress(RequestError):  # requests and batches report a failing disk
            await self._store.sweep()
