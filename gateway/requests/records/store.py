"""One front's use of the request records: those that it runs, and those that it only reads."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine

from gateway import log
from gateway.requests.generation import Generation
from gateway.requests.records.recorder import Conclude, Recorder, failed
from gateway.storage.group_commit import GroupCommit
from gateway.storage.record_schema import NewRecord, Part, Row
from gateway.storage.record_table import NoRoomError, RecordTable
from gateway.supervisor.client import SupervisorClient
from shared.errors import ErrorCode, Failure, RequestError, failure_of

SWEEP_SECONDS = 1
POLL_SECONDS = 0.03
CANCEL_SECONDS = 30
CLOSE_SECONDS = 2
# A request that a front has died with so often may be what kills them.
MAX_RESUMES = 20

CANCEL = "cancel"  # a notice to the fronts from before a reload

_INTERRUPTED = Failure(
    ErrorCode.SHUTTING_DOWN, "The server stopped during this answer, and could not continue it."
)

# Gives the generation for a record whose front has gone, once its model can run it.
Revive = Callable[[Row, Recorder], Awaitable[Generation]]


class RecordStore:
    def __init__(
        self, database: GroupCommit, supervisor: SupervisorClient, conclude: Conclude
    ) -> None:
        self.database = database
        self.running: dict[str, Recorder] = {}  # in this front
        self.being_read: Counter[str] = Counter()
        self._supervisor = supervisor
        self._conclude = conclude
        self._tasks: dict[str, asyncio.Task[None]] = {}
        supervisor.on_notice[CANCEL] = self._cancel_here

    async def begin(
        self, new: NewRecord, generation: Generation, running: contextlib.ExitStack
    ) -> bool:
        """Record an accepted request, and take over `running`. False if its retry key is taken."""
        recorder, held = Recorder(new, self.database, self._conclude), running.pop_all()
        inserting = self.database.run(lambda table: table.insert(new))

        async def record() -> None:
            """It sees the record to its end even if the caller is cancelled."""
            with held:
                await asyncio.wait([inserting])
                if inserting.exception() or not inserting.result():
                    return
                last = await recorder.record(generation)
            await recorder.end(last)

        self._start(recorder, record())
        try:
            return await asyncio.shield(inserting)
        except NoRoomError as error:
            raise _no_room(new, error) from None

    async def entries(self, record: str) -> list[bytes]:
        """All that it has so far."""
        if recorder := self.running.get(record):
            return list(recorder.entries)
        return await self.database.run(lambda table: _all_entries(table, record))

    async def cancel(self, record: str) -> None:
        """Returns when it has ended, in whichever front."""
        try:
            async with asyncio.timeout(CANCEL_SECONDS):
                while await self.database.run(lambda table: table.is_running(record)):
                    self._cancel_here(record)
                    self._supervisor.tell_predecessors(CANCEL, record)
                    await asyncio.sleep(POLL_SECONDS)
        except TimeoutError:
            message = "The response is still being stopped. Try again."
            raise RequestError(ErrorCode.STORAGE_UNAVAILABLE, message) from None

    async def delete(self, record: str) -> None:
        await self.cancel(record)
        await self.database.run(lambda table: table.delete(record))
        await self.database.erase_deleted()

    def note_read(self, record: str, has_all: bool) -> None:
        noting = self.database.run(lambda table: table.note_read(record, has_all))
        noting.add_done_callback(asyncio.Future.exception)  # requests report a failing disk

    async def maintain(self, revive: Revive) -> None:
        """Until cancelled, remove what has expired and take over from fronts that have gone."""
        known, ticks, supervisor = None, 0, self._supervisor
        while True:
            with contextlib.suppress(RequestError):  # requests report a failing disk
                live = [supervisor.front, *supervisor.predecessors.draining]
                if live != known and not supervisor.is_released:
                    await self._adopt(live, revive)
                    known = live
                if (ticks := ticks + 1) * POLL_SECONDS >= SWEEP_SECONDS:
                    ticks = 0
                    await self._sweep()
            await asyncio.sleep(POLL_SECONDS)

    async def close(self, failure: Failure) -> None:
        """What can be resumed is left for the next front. The rest ends with the failure."""
        for record, recorder in self.running.items():
            if recorder.interrupt(failure):
                self._tasks[record].cancel()
        if tasks := list(self._tasks.values()):
            await asyncio.wait(tasks, timeout=CLOSE_SECONDS)
        for task in tasks:
            task.cancel()

    def _start(self, recorder: Recorder, work: Coroutine[None, None, None]) -> None:
        self.running[recorder.id] = recorder
        self._tasks[recorder.id] = task = asyncio.create_task(work)
        task.add_done_callback(lambda _: self.running.pop(recorder.id))
        task.add_done_callback(lambda _: self._tasks.pop(recorder.id))

    def _cancel_here(self, record: str) -> None:
        if recorder := self.running.get(record):
            recorder.cancel()

    async def _sweep(self) -> None:
        being_read = list(self.being_read)
        for record in await self.database.run(lambda table: table.sweep(being_read)):
            recorder = self.running.get(record)
            if recorder and not (recorder.about.is_background or record in self.being_read):
                recorder.cancel()
        await self.database.erase_deleted()

    async def _adopt(self, live: list[int], revive: Revive) -> None:
        def adopt(table: RecordTable) -> list[tuple[Row, list[bytes]]]:
            # A newer front's records must not be taken for a dead one's.
            rows = [] if self._supervisor.is_released else table.adopt(live)
            return [(row, _all_entries(table, row.id)) for row in rows]

        if orphans := await self.database.run(adopt):
            log.info("Requests to take over from a front that has gone: %d", len(orphans))
        for row, entries in orphans:
            new = NewRecord(row.id, row.owner, row.about, row.parts, row.retry_key)
            recorder = Recorder(new, self.database, self._conclude)
            recorder.entries = entries
            self._start(recorder, self._resume(row, recorder, revive))

    async def _resume(self, row: Row, recorder: Recorder, revive: Revive) -> None:
        try:
            if Part.REQUEST not in row.parts or row.resumes > MAX_RESUMES:
                raise RequestError.of(_INTERRUPTED)
            with await revive(row, recorder) as generation:
                last = await recorder.record(generation)
        except Exception as error:
            last = failed(failure_of(error, log, row.about.request_id))
        await recorder.end(last)


def _all_entries(table: RecordTable, record: str) -> list[bytes]:
    entries: list[bytes] = []
    while more := table.entries(record, len(entries)):
        entries += more
    return entries


def _no_room(new: NewRecord, error: NoRoomError) -> RequestError:
    instead = "with `store: false`" if Part.HEAD in new.parts else "without an `Idempotency-Key`"
    if error.can_never_fit:
        message = f"A key may store {error.most} bytes, and this is more. Send it {instead}."
        return RequestError(ErrorCode.BODY_TOO_LARGE, message)
    return RequestError(
        ErrorCode.QUEUE_FULL,
        "Answers that are yet to be read leave no room in this key's share of "
        f"--max-idempotency-bytes. Try again later, or {instead}.",
    )
