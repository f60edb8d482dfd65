"""Takes one batch from whatever status it has to its end."""

import asyncio
import contextlib
import tempfile
import threading
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from gateway import log
from gateway.batches.concurrency import ConcurrencyLimit
from gateway.batches.inspection import inspect
from gateway.batches.owner import Owner
from gateway.batches.progress import ProgressTracker, RowResult, request_id, result_line
from gateway.batches.reader import RowReader
from gateway.batches.submitter import RowSubmitter
from gateway.storage.files import damaged, disk_faults, on_disk
from gateway.storage.schema import Batch, Problem, Status
from gateway.storage.store import Store
from shared.errors import ErrorCode, Failure, RequestError, failure_of

T = TypeVar("T")

# A crash loses the rows that ended within about this time. They were not yet counted.
COMMIT_SECONDS = 0.2
RETRY_SECONDS = 1
MAX_RUNNING_PER_KEY = 16

_TRANSIENT = {ErrorCode.STORAGE_FULL, ErrorCode.STORAGE_UNAVAILABLE}
_NOT_RUN = {
    Status.CANCELLED: ("batch_cancelled", "The batch was cancelled before this row had run."),
    Status.EXPIRED: ("batch_expired", "The batch's window ended before this row had run."),
}


@dataclass
class TenantBatchLimits:
    """What the batches of one key share."""

    owner: Owner
    validating: asyncio.Lock = field(default_factory=asyncio.Lock)
    running: asyncio.Semaphore = field(
        default_factory=lambda: asyncio.Semaphore(MAX_RUNNING_PER_KEY)
    )
    concurrencies: set[ConcurrencyLimit] = field(default_factory=set)


class BatchRunner:
    def __init__(
        self,
        batch: Batch,
        store: Store,
        limits: TenantBatchLimits | None,
        max_rows: int,
        failing_rows: asyncio.Lock,
    ) -> None:
        """With no `limits`, the batch is for another server: it can only expire or be cancelled."""
        self._batch = batch
        self._store = store
        self._limits = limits
        self._max_rows = max_rows
        self._input = store.contents.path(batch.input_file_id)
        self._tracker = ProgressTracker(batch.progress)
        self._failing_rows = failing_rows
        self._is_cancelled = asyncio.Event()
        self._submitter: RowSubmitter | None = None
        self._trouble: Problem | None = None

    @property
    def batch(self) -> Batch:
        """As it was last stored."""
        return self._batch

    @property
    def trouble(self) -> Problem | None:
        """Why it stands still."""
        cause = self._submitter and self._submitter.outage
        if self._limits and self._batch.status == Status.IN_PROGRESS:
            cause = self._limits.owner.tenant.obstacle() or cause
        return self._trouble or (_problem(cause) if cause else None)

    def cancel(self) -> None:
        """Call it once the store has the batch as cancelling."""
        self._is_cancelled.set()

    async def run(self) -> None:
        try:
            if not self._batch.is_stopping:
                is_whole = await self._work_until_stopped()
                await self._advance(Status.FINALIZING, ran_out_of_time=not is_whole)
            if not self._batch.has_ended:
                await self._close()
        except asyncio.CancelledError:
            with contextlib.suppress(RequestError):
                await self._commit()
            raise
        except Exception as error:
            failure = failure_of(error, log, self._batch.id)
            await self._advance(Status.FAILED, problems=[_problem(failure)])
        batch, progress = self._batch, self._batch.progress
        counts = (progress.output.rows, progress.errors.rows)
        log.info(
            "%s is %s: %d requests answered, %d refused or not run", batch.id, batch.status, *counts
        )

    async def _work_until_stopped(self) -> bool:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(w) for w in (self._work(), self._is_cancelled.wait())]
            seconds = self._batch.expires_at - time.time()
            await asyncio.wait(tasks, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
            for task in tasks:
                task.cancel()
        return not tasks[0].cancelled()

    async def _work(self) -> None:
        if not (limits := self._limits):
            models = ", ".join(self._batch.models)
            message = f"It waits for a server that has its API key and its models: {models}."
            self._note(Problem(ErrorCode.MODEL_NOT_FOUND, message))
            await asyncio.Future()
            return
        if self._batch.status == Status.VALIDATING:
            async with limits.validating:
                await self._retry(lambda: self._validate(limits.owner))
        if self._batch.status == Status.IN_PROGRESS:
            async with limits.running:
                await self._generate(limits)

    async def _validate(self, owner: Owner) -> None:
        batch, is_abandoned = self._batch, threading.Event()
        with disk_faults(), tempfile.TemporaryFile() as order:
            try:
                problems, models = await on_disk(
                    inspect, batch, self._input, owner, self._max_rows, order, is_abandoned
                )
            finally:
                is_abandoned.set()
            if problems:
                await self._advance(Status.FAILED, problems=problems, models=models)
                return
            size = await self._retry(lambda: self._store.put_order(batch, order))
        await self._advance(Status.IN_PROGRESS, models=models, order_bytes=size)

    async def _generate(self, limits: TenantBatchLimits) -> None:
        models, siblings = self._batch.models, limits.concurrencies
        concurrency = ConcurrencyLimit(limits.owner, models, self._tracker, siblings)
        reader = RowReader(self._batch, self._store.contents, self._tracker)
        self._submitter = submitter = RowSubmitter(self._batch, self._tracker, concurrency)
        async with asyncio.TaskGroup() as group:
            feeding = group.create_task(submitter.run(lambda: self._retry(reader.read)))
            while not feeding.done():
                await asyncio.wait([feeding], timeout=COMMIT_SECONDS)
                await self._retry(self._commit)
        await self._retry(self._commit)
        if self._batch.rows_left:
            raise damaged(self._batch.input_file_id)

    async def _close(self) -> None:
        status = Status.EXPIRED if self._batch.ran_out_of_time else Status.COMPLETED
        if self._batch.status == Status.CANCELLING:
            status = Status.CANCELLED
        problems = []
        if self._batch.rows_left and Status.IN_PROGRESS in self._batch.times:
            async with self._failing_rows:
                problems = await self._retry(lambda: self._fail_remaining_rows(_NOT_RUN[status]))
        await self._advance(status, problems=problems)

    async def _fail_remaining_rows(self, cause: tuple[str, str]) -> list[Problem]:
        """It does not wait for room, as a batch's files cannot be deleted until it has ended."""
        reader = RowReader(self._batch, self._store.contents, self._tracker)
        try:
            await self._commit()
            while rows := await reader.read():
                for place, _, row in rows:
                    line = result_line(request_id(self._batch, place), row.custom_id, None, cause)
                    self._tracker.answer(place, RowResult(line, None))
                if self._tracker.is_full:
                    await self._commit()
            await self._commit()
        except RequestError as error:
            if error.failure.code != ErrorCode.STORAGE_FULL:
                raise
            message = f"{self._batch.rows_left} rows are in neither result file. {error}"
            return [Problem(error.failure.code, message)]
        return []

    async def _commit(self) -> None:
        if commit := self._tracker.commit():
            batch = self._batch
            self._batch = await self._store.add_results(batch.owner, batch.id, commit)
            self._tracker.confirm(commit)
            if self._limits:
                before, after = batch.progress, commit.progress
                self._limits.owner.tenant.note_rows(
                    after.output.rows - before.output.rows, after.errors.rows - before.errors.rows
                )

    async def _advance(self, status: Status, **changes: Any) -> None:
        owner, batch_id = self._batch.owner, self._batch.id
        self._batch = await self._retry(
            lambda: self._store.advance(owner, batch_id, status, **changes)
        )

    async def _retry(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Wait out a full or failing disk."""
        has_failed = False
        while True:
            try:
                result = await attempt()
            except RequestError as error:
                if error.failure.code not in _TRANSIENT:
                    raise
                has_failed = True
                self._note(_problem(error.failure))
                await asyncio.sleep(RETRY_SECONDS)
            else:
                if has_failed:
                    self._trouble = None
                return result

    def _note(self, trouble: Problem) -> None:
        if trouble != self._trouble:
            log.warning("%s stands still. %s", self._batch.id, trouble.message)
        self._trouble = trouble


def _problem(failure: Failure) -> Problem:
    return Problem(failure.code, failure.message)
