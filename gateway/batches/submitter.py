"""Runs the rows of one batch as requests, until each has a result."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Awaitable, Callable

from gateway import log
from gateway.batches.concurrency import ConcurrencyLimit
from gateway.batches.progress import ProgressTracker, RowResult, request_id, result_line
from gateway.batches.reader import OpenRow
from gateway.storage.schema import Batch
from shared.errors import ErrorCode, Failure, failure_of

LOOK_AGAIN_SECONDS = 0.1
BACK_OFF_SECONDS = 0.5
# These say nothing about the row, so it runs later.
_TRANSIENT = {
    ErrorCode.QUEUE_FULL,
    ErrorCode.RATE_LIMIT_EXCEEDED,
    ErrorCode.INSUFFICIENT_QUOTA,
    ErrorCode.INVALID_API_KEY,
    ErrorCode.MODEL_LOADING,
    ErrorCode.ENGINE_LOST,
    ErrorCode.ENGINE_STALLED,
    ErrorCode.WEIGHTS_CHANGED,
    ErrorCode.WEIGHTS_STALE,
    ErrorCode.SHUTTING_DOWN,
}


class RowSubmitter:
    def __init__(
        self, batch: Batch, tracker: ProgressTracker, concurrency: ConcurrencyLimit
    ) -> None:
        self._batch = batch
        self._tracker = tracker
        self._concurrency = concurrency
        self._waiting: deque[OpenRow] = deque()
        self._held_until = 0.0
        self._refusal: Failure | None = None

    @property
    def outage(self) -> Failure | None:
        """Set while its rows are refused because a model is down."""
        is_recent = time.monotonic() < self._held_until + BACK_OFF_SECONDS
        is_outage = self._refusal and self._refusal.code == ErrorCode.ENGINE_LOST
        return self._refusal if is_recent and is_outage else None

    async def run(self, read: Callable[[], Awaitable[list[OpenRow]]]) -> None:
        concurrency = self._concurrency
        concurrency.siblings.add(concurrency)
        try:
            async with asyncio.TaskGroup() as group:
                while concurrency.has_unread or self._waiting or concurrency.sequences:
                    if concurrency.has_unread and not self._waiting:
                        self._waiting += (rows := await read())
                        concurrency.has_unread = bool(rows)
                    elif self._waiting and self._may_start():
                        group.create_task(self._run_row(self._waiting.popleft()))
                        # The row takes its room, or is refused, before the next is started.
                        await asyncio.sleep(0)
                    else:
                        await self._pause()
        finally:
            concurrency.siblings.remove(concurrency)

    def _may_start(self) -> bool:
        is_held = time.monotonic() < self._held_until
        return self._concurrency.take_turn(is_ready=not is_held and not self._tracker.is_full)

    async def _pause(self) -> None:
        self._concurrency.look_again.clear()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(LOOK_AGAIN_SECONDS):
                await self._concurrency.look_again.wait()

    async def _run_row(self, opened: OpenRow) -> None:
        row, row_id = opened.row, request_id(self._batch, opened.place)
        try:
            result = await self._generate(opened, row_id)
        except Exception as error:
            failure = failure_of(error, log, row_id)
            if failure.code in _TRANSIENT:
                self._waiting.appendleft(opened)
                self._refusal = failure
                self._held_until = time.monotonic() + BACK_OFF_SECONDS
                return
            reply, cause = self._concurrency.owner.refusal(failure), (failure.code, failure.message)
            result = RowResult(result_line(row_id, row.custom_id, reply, cause), None)
        self._tracker.answer(opened.place, result)
        self._held_until = 0  # it has left room for another
        self._concurrency.look_again.set()

    async def _generate(self, opened: OpenRow, row_id: str) -> RowResult:
        concurrency, row, sequences = self._concurrency, opened.row, 1
        concurrency.sequences += 1
        concurrency.bytes += opened.size
        try:
            url = row.url or self._batch.endpoint
            request = await concurrency.owner.decode(url, bytes(row.body), self._batch, row_id)
            sequences = request.sequences
            concurrency.sequences += sequences - 1
            body, usage = await request.whole()
            concurrency.note_tokens((usage.prompt_tokens + usage.generated_tokens) / sequences)
            return RowResult(result_line(row_id, row.custom_id, (200, body)), usage, request.usage)
        finally:
            concurrency.sequences -= sequences
            concurrency.bytes -= opened.size
