"""Runs the rows of one batch as requests, until each has a result."""

import asyncio
import contextlib
import logging
import time
from collections import deque
from collections.abc import Awaitable, Callable

from gateway.batches.ledger import Ledger, Result
from gateway.batches.reader import OpenRow
from gateway.batches.records import Batch
from gateway.batches.results import request_id, result_line
from gateway.batches.window import Window
from shared.errors import INTERNAL_FAULT, ErrorCode, Failure, RequestError

log = logging.getLogger("headrace")

LOOK_AGAIN_SECONDS = 0.1
BACK_OFF_SECONDS = 0.5
# These say nothing about the row, so it runs later.
_PASSING = {
    ErrorCode.QUEUE_FULL,
    ErrorCode.RATE_LIMIT_EXCEEDED,
    ErrorCode.MODEL_LOADING,
    ErrorCode.ENGINE_LOST,
    ErrorCode.ENGINE_STALLED,
    ErrorCode.WEIGHTS_CHANGED,
    ErrorCode.WEIGHTS_STALE,
    ErrorCode.SHUTTING_DOWN,
}


class Feeder:
    def __init__(self, batch: Batch, ledger: Ledger, window: Window) -> None:
        self._batch = batch
        self._ledger = ledger
        self._window = window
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
        window = self._window
        window.siblings.add(window)
        try:
            async with asyncio.TaskGroup() as group:
                while window.has_unread or self._waiting or window.sequences:
                    if window.has_unread and not self._waiting:
                        self._waiting += (rows := await read())
                        window.has_unread = bool(rows)
                    elif self._waiting and self._may_start():
                        group.create_task(self._run_row(self._waiting.popleft()))
                        # The row takes its room, or is refused, before the next is started.
                        await asyncio.sleep(0)
                    else:
                        await self._pause()
        finally:
            window.siblings.remove(window)

    def _may_start(self) -> bool:
        is_held = time.monotonic() < self._held_until
        return self._window.take_turn(is_ready=not is_held and not self._ledger.is_full)

    async def _pause(self) -> None:
        self._window.look_again.clear()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(LOOK_AGAIN_SECONDS):
                await self._window.look_again.wait()

    async def _run_row(self, opened: OpenRow) -> None:
        row, row_id = opened.row, request_id(self._batch, opened.place)
        try:
            result = await self._generate(opened, row_id)
        except Exception as error:
            if not isinstance(error, RequestError):
                log.exception("The row %s met a fault", row_id)
            failure = error.failure if isinstance(error, RequestError) else INTERNAL_FAULT
            if failure.code in _PASSING:
                self._waiting.appendleft(opened)
                self._refusal = failure
                self._held_until = time.monotonic() + BACK_OFF_SECONDS
                return
            reply, cause = self._window.owner.refusal(failure), (failure.code, failure.message)
            result = Result(result_line(row_id, row.custom_id, reply, cause), None)
        self._ledger.answer(opened.place, result)
        self._held_until = 0  # it has left room for another
        self._window.look_again.set()

    async def _generate(self, opened: OpenRow, row_id: str) -> Result:
        window, row, sequences = self._window, opened.row, 1
        window.sequences += 1
        window.bytes += opened.size
        try:
            url = row.url or self._batch.endpoint
            request = await window.owner.decode(url, bytes(row.body), self._batch, row_id)
            sequences = request.sequences
            window.sequences += sequences - 1
            body, usage = await request.whole()
            window.note_tokens((usage.prompt_tokens + usage.generated_tokens) / sequences)
            return Result(result_line(row_id, row.custom_id, (200, body)), usage)
        finally:
            window.sequences -= sequences
            window.bytes -= opened.size
