"""One server's batches. It takes the store only when it has work there, or is asked for it."""

import asyncio
import contextlib
import logging
from collections.abc import Mapping

from gateway.batches.owner import Owner
from gateway.batches.records import Batch, Problem, Status
from gateway.batches.run import Lane, Run
from gateway.batches.storage import Storage
from gateway.batches.store import Store
from gateway.settings import BatchSettings
from shared.errors import ErrorCode, RequestError, StartError

log = logging.getLogger("headrace")

SWEEP_SECONDS = 1


class Desk:
    def __init__(self, settings: BatchSettings, owners: Mapping[str, Owner]) -> None:
        self.settings = settings
        self._storage = Storage(settings.folder, settings.max_storage_bytes, len(owners))
        self._lanes = {name: Lane(owner) for name, owner in owners.items()}
        self._runs: dict[str, Run] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._opening = asyncio.Lock()
        self._writing_off = asyncio.Lock()  # batches often end together, and each takes memory
        self._is_open = False

    async def resume(self) -> None:
        """Carry on with what an earlier server left."""
        try:
            if not await self._storage.exists():
                return
            batches = await self._open()
        except RequestError as error:
            # Every server of one user has the default folder, and most have no use for it.
            if self.settings.is_folder_chosen:
                raise StartError(f"{self.settings.folder}: {error}") from None
            log.warning(
                "No files or batches can be served from %s. %s", self.settings.folder, error
            )
            return
        if count := sum(self._lane_for(batch) is not None for batch in batches):
            log.info("Unfinished batches to carry on with: %d", count)
            self._begin(batches)
        else:
            await self._storage.close()

    async def storage(self) -> Storage:
        if not self._is_open:
            async with self._opening:
                if not self._is_open:
                    self._begin(await self._open())
        return self._storage

    async def close(self) -> None:
        """Rows that have ended are stored first. The others run after the next start."""
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._storage.close()

    async def create(self, batch: Batch) -> Batch:
        batch = await (await self.storage()).call(Store.add_batch, batch)
        self._run(batch)
        return batch

    async def cancel(self, owner: str | None, batch_id: str) -> Batch:
        batch = await (await self.storage()).call(Store.advance, owner, batch_id, Status.CANCELLING)
        if Status.CANCELLING not in batch.times:
            message = f"The batch is {batch.status}, so it cannot be cancelled."
            raise RequestError(ErrorCode.CONFLICT, message)
        if run := self._runs.get(batch_id):
            run.cancel()
        return batch

    @property
    def unfinished(self) -> list[Batch]:
        return [run.batch for run in self._runs.values()]

    def trouble_of(self, batch: Batch) -> Problem | None:
        run = self._runs.get(batch.id)
        return run.trouble if run and not batch.has_ended else None

    async def _open(self) -> list[Batch]:
        await self._storage.open()
        await self._sweep()
        return await self._storage.call(Store.unfinished_batches)

    def _begin(self, batches: list[Batch]) -> None:
        self._is_open = True
        self._tasks.add(asyncio.create_task(self._keep_sweeping()))
        for batch in batches:
            self._run(batch)

    def _lane_for(self, batch: Batch) -> Lane | None:
        """On a server with other models, every row would fail."""
        lane = self._lanes.get(batch.owner)
        return lane if lane and set(batch.models) <= set(lane.owner.models()) else None

    def _run(self, batch: Batch) -> None:
        run = Run(
            batch, self._storage, self._lane_for(batch), self.settings.max_rows, self._writing_off
        )
        self._runs[batch.id] = run
        self._tasks.add(task := asyncio.create_task(run.run()))
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: self._runs.pop(batch.id))

    async def _keep_sweeping(self) -> None:
        while True:
            await asyncio.sleep(SWEEP_SECONDS)
            await self._sweep()

    async def _sweep(self) -> None:
        with contextlib.suppress(RequestError):  # requests and batches report a failing disk
            await self._storage.call(Store.sweep)
