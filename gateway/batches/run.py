"""Takes one batch from whatever status it has to its end."""

import asyncio
import contextlib
import functools
import logging
import threading
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from gateway.batches.feeder import Feeder
from gateway.batches.ledger import Ledger, Result
from gateway.batches.owner import Owner
from gateway.batches.reader import Reader
from gateway.batches.records import Batch, Problem, Status
from gateway.batches.results import request_id, result_line
from gateway.batches.rows import Row, model_of
from gateway.batches.shelf import damaged
from gateway.batches.storage import Storage, on_disk
from gateway.batches.store import Store
from gateway.batches.validation import validate
from gateway.batches.window import Window
from shared.errors import INTERNAL_FAULT, ErrorCode, Failure, RequestError

log = logging.getLogger("headrace")

T = TypeVar("T")

# A crash loses the rows that ended within about this time. They were not yet counted.
COMMIT_SECONDS = 0.2
RETRY_SECONDS = 1
MAX_RUNNING_PER_KEY = 16

_MAY_PASS = {ErrorCode.STORAGE_FULL, ErrorCode.STORAGE_UNAVAILABLE}
_NOT_RUN = {
    Status.CANCELLED: ("batch_cancelled", "The batch was cancelled before this row had run."),
    Status.EXPIRED: ("batch_expired", "The batch's window ended before this row had run."),
}


@dataclass
class Lane:
    """What the batches of one key share."""

    owner: Owner
    validating: asyncio.Lock = field(default_factory=asyncio.Lock)
    running: asyncio.Semaphore = field(
        default_factory=lambda: asyncio.Semaphore(MAX_RUNNING_PER_KEY)
    )
    windows: set[Window] = field(default_factory=set)


class Run:
    def __init__(
        self,
        batch: Batch,
        storage: Storage,
        lane: Lane | None,
        max_rows: int,
        writing_off: asyncio.Lock,
    ) -> None:
        """With no lane, the batch is not for this server, and can only expire or be cancelled."""
        self._batch = batch
        self._storage = storage
        self._lane = lane
        self._max_rows = max_rows
        self._input = storage.shelf.path(batch.input_file_id)
        self._ledger = Ledger(batch.progress)
        self._writing_off = writing_off
        self._is_cancelled = asyncio.Event()
        self._feeder: Feeder | None = None
        self._trouble: Problem | None = None

    @property
    def batch(self) -> Batch:
        """As it was last stored."""
        return self._batch

    @property
    def trouble(self) -> Problem | None:
        """Why it stands still."""
        outage = self._feeder and self._feeder.outage
        return self._trouble or (_problem(outage) if outage else None)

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
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            if not isinstance(error, RequestError):
                log.exception("The batch %s met a fault", self._batch.id)
            failure = error.failure if isinstance(error, RequestError) else INTERNAL_FAULT
            await self._advance(Status.FAILED, problems=[_problem(failure)])
        batch, progress = self._batch, self._batch.progress
        counts = (progress.output.rows, progress.errors.rows)
        log.info("%s is %s: %d rows completed, %d failed", batch.id, batch.status, *counts)

    async def _work_until_stopped(self) -> bool:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(w) for w in (self._work(), self._is_cancelled.wait())]
            seconds = self._batch.expires_at - time.time()
            await asyncio.wait(tasks, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
            for task in tasks:
                task.cancel()
        return not tasks[0].cancelled()

    async def _work(self) -> None:
        if not (lane := self._lane):
            models = ", ".join(self._batch.models)
            message = f"It waits for a server that has its API key and its models: {models}."
            self._note(Problem(ErrorCode.MODEL_NOT_FOUND, message))
            await asyncio.Future()
            return
        if self._batch.status == Status.VALIDATING:
            async with lane.validating:
                await self._persist(lambda: self._validate(lane.owner))
        if self._batch.status == Status.IN_PROGRESS:
            async with lane.running:
                await self._generate(Window(lane.owner, self._batch.models, lane.windows))

    async def _validate(self, owner: Owner) -> None:
        models: set[str | None] = set()
        is_abandoned = threading.Event()
        defaults_for = functools.lru_cache(64)(owner.defaults_for)

        def visit(row: Row) -> None:
            if is_abandoned.is_set():
                raise asyncio.CancelledError
            if asked := model_of(row):
                models.add(owner.model_for(asked))
            else:
                models.update(
                    defaults_for(row.url or self._batch.endpoint, self._batch.default_model)
                )

        try:
            problems = await on_disk(validate, self._input, self._max_rows, visit)
        finally:
            is_abandoned.set()
        status = Status.FAILED if problems else Status.IN_PROGRESS
        await self._advance(status, problems=problems, models=sorted(filter(None, models)))

    async def _generate(self, window: Window) -> None:
        reader = Reader(self._input, self._ledger)
        self._feeder = feeder = Feeder(self._batch, self._ledger, window)
        async with asyncio.TaskGroup() as group:
            feeding = group.create_task(feeder.run(lambda: self._persist(reader.read)))
            while not feeding.done():
                await asyncio.wait([feeding], timeout=COMMIT_SECONDS)
                await self._persist(self._commit)
        await self._persist(self._commit)
        if self._batch.rows_left:
            raise damaged(self._batch.input_file_id)

    async def _close(self) -> None:
        status = Status.EXPIRED if self._batch.ran_out_of_time else Status.COMPLETED
        if self._batch.status == Status.CANCELLING:
            status = Status.CANCELLED
        problems = []
        if self._batch.rows_left and Status.IN_PROGRESS in self._batch.times:
            async with self._writing_off:
                problems = await self._persist(lambda: self._write_off(_NOT_RUN[status]))
        await self._advance(status, problems=problems)

    async def _write_off(self, cause: tuple[str, str]) -> list[Problem]:
        """It does not wait for room, as a batch's files cannot be deleted until it has ended."""
        reader = Reader(self._input, self._ledger)
        try:
            await self._commit()
            while rows := await reader.read():
                for place, _, row in rows:
                    line = result_line(request_id(self._batch, place), row.custom_id, None, cause)
                    self._ledger.answer(place, Result(line, None))
                if self._ledger.is_full:
                    await self._commit()
            await self._commit()
        except RequestError as error:
            if error.failure.code != ErrorCode.STORAGE_FULL:
                raise
            message = f"{self._batch.rows_left} rows are in neither result file. {error}"
            return [Problem(error.failure.code, message)]
        return []

    async def _commit(self) -> None:
        if entry := self._ledger.entry():
            batch = self._batch
            self._batch = await self._storage.call(Store.add_results, batch.owner, batch.id, entry)
            self._ledger.confirm(entry)

    async def _advance(self, status: Status, **changes: Any) -> None:
        owner, batch_id = self._batch.owner, self._batch.id
        self._batch = await self._persist(
            lambda: self._storage.call(Store.advance, owner, batch_id, status, **changes)
        )

    async def _persist(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Wait out a full or failing disk."""
        has_failed = False
        while True:
            try:
                result = await attempt()
            except RequestError as error:
                if error.failure.code not in _MAY_PASS:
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
