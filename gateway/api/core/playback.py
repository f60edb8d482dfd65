"""Makes a reply into its record's recording, and plays that to a client."""

import asyncio
import contextlib
from collections.abc import Awaitable, Iterator

from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from gateway import log
from gateway.api.core.connection import COMMENT_BETWEEN_IDS, KeepAlive, OnDisconnect
from gateway.api.core.reply import EventStream, Reply
from gateway.requests.records import Cursor, RecordStore, RequestRecord
from shared.errors import RequestError, failure_of


async def record_reply(
    records: RecordStore, record: RequestRecord, making_reply: Awaitable[Reply]
) -> None:
    recording = record.recording

    async def send(message: Message) -> None:
        if message["type"] == "http.response.start":
            recording.head = message
            recording.write(b"", is_last=False)
            return
        is_kept = records.grow(record, len(message["body"]))
        recording.write(message["body"], is_last=not message.get("more_body"))
        if not is_kept:
            if not recording.cursors:
                raise asyncio.CancelledError
            await recording.discard_when_read()

    # A failure is not kept, so that a retry gets a new try.
    try:
        reply = await making_reply
        recording.is_stream = isinstance(reply, EventStream)
        if not await reply.send_to(send) and not record.is_persistent:
            records.forget(record)
    except Exception as error:
        recording.refusal = failure_of(error, log)
        recording.write(b"", is_last=True)
        records.forget(record)
    finally:
        records.on_task_end(record)


class Playback(Response):
    def __init__(
        self, records: RecordStore, record: RequestRecord, position: int, keep_alive_seconds: float
    ) -> None:
        self._keep_alive_seconds = keep_alive_seconds
        self._records = records
        self._record = record
        self._cursor = Cursor(position, wants_ids=not record.is_persistent)
        self._has_all = self._has_left = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        keep_alive = KeepAlive(send, self._keep_alive_seconds, COMMENT_BETWEEN_IDS)
        try:
            with self._reading(), OnDisconnect(receive, self._leave):
                self._has_all = await self._play(send, keep_alive.send)
        finally:
            keep_alive.stop()

    def _leave(self) -> None:
        self._has_left = True
        self._cursor.has_news.set()

    async def copy_to(self, send: Send) -> None:
        """For another recording. That is no client, so the record stays unread."""
        with self._reading():
            await self._play(send, send)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        record = self._record
        record.recording.cursors.add(self._cursor)
        self._records.cancel_expiry(record)
        try:
            yield
        finally:
            record.recording.leave(self._cursor)
            self._records.on_reader_gone(record, self._has_all)

    async def _play(self, send: Send, send_stream: Send) -> bool:
        recording, cursor, has_begun = self._record.recording, self._cursor, False
        while not self._has_left:
            cursor.has_news.clear()
            if recording.head and not has_begun:
                has_begun = True
                send = send_stream if recording.is_stream else send
                await send(recording.head)
            elif cursor.position < recording.length:
                piece = recording.read(cursor)
                await send({"type": "http.response.body", "body": piece, "more_body": True})
            elif recording.refusal:
                raise RequestError.of(recording.refusal)
            elif recording.is_complete:
                await send({"type": "http.response.body", "body": b""})
                return True
            else:
                await cursor.has_news.wait()
        return False
