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
from shared.errors import INTERNAL_FAULT, ErrorCode, RequestError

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
    ErrorCode.SHUTTING_DOWN,
}


class Feeder:
    def __init__(self, batch: Batch, ledger: Ledger, window: Window) -> None:
        self._batch = batch
        self._ledger = ledger
        self._window = window
        self._waiting: deque[OpenRow] = deque()
        self._held_until = 0.0
        self._has_news = asyncio.Event()

    async def run(self, read: Callable[[], Awaitable[list[OpenRow]]]) -> None:
        window, has_unread = self._window, True
        window.neighbours.add(window)
        try:
            async with asyncio.TaskGroup() as group:
                while has_unread or self._waiting or window.sequences:
                    if has_unread and not self._waiting:
                        self._waiting += (rows := await read())
                        if not (has_unread := bool(rows)):
                            window.neighbours.remove(window)
                    elif self._waiting and self._may_start():
                        group.create_task(self._run_row(self._waiting.popleft()))
                        # The row takes its room, or is refused, before the next is started.
                        await asyncio.sleep(0)
                    else:
                        await self._pause()
        finally:
            window.neighbours.discard(window)

    def _may_start(self) -> bool:
        is_held = time.monotonic() < self._held_until
        return not is_held and not self._ledger.is_full and self._window.has_room

    async def _pause(self) -> None:
        self._has_news.clear()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(LOOK_AGAIN_SECONDS):
                await self._has_news.wait()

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
                self._held_until = time.monotonic() + BACK_OFF_SECONDS
                return
            reply, cause = self._window.owner.refusal(failure), (failure.code, failure.message)
            result = Result(result_line(row_id, row.custom_id, reply, cause), None)
        self._ledger.answer(opened.place, result)
        self._held_until = 0  # it has left room for another
        self._has_news.set()

    async def _generate(self, opened: OpenRow, row_id: str) -> Result:
        window, row, sequences = self._window, opened.row, 1
        window.sequences += 1
        window.bytes += opened.size
        try:
            url = row.url or self._batch.endpoint
            request = await window.owner.decode(url, bytes(row.body), row_id)
            sequences = request.sequences
            window.sequences += sequences - 1
            body, usage = await request.whole()
            return Result(result_line(row_id, row.custom_id, (200, body)), usage)
        finally:
            window.sequences -= sequences
            window.bytes -= opened.size
