"""Makes a reply into its entry's recording, and plays that to a client."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Iterator

from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from gateway.api.idempotency.recording import Reader
from gateway.api.idempotency.store import AnswerStore, Entry
from gateway.api.keep_alive import COMMENT_BETWEEN_IDS, KeepAlive
from gateway.api.reply import EventStream, Reply
from gateway.http.departure import on_departure
from shared.errors import INTERNAL_FAULT, RequestError

log = logging.getLogger("headrace")


async def record(answers: AnswerStore, entry: Entry, making_reply: Awaitable[Reply]) -> None:
    recording = entry.recording

    async def send(message: Message) -> None:
        if message["type"] == "http.response.start":
            recording.head = message
            recording.write(b"", is_last=False)
            return
        is_kept = answers.grow(entry, len(message["body"]))
        recording.write(message["body"], is_last=not message.get("more_body"))
        if not is_kept:
            if not recording.readers:
                raise asyncio.CancelledError
            await recording.discard_when_read()

    # A failure is not kept, so that a retry gets a new try.
    try:
        reply = await making_reply
        recording.is_stream = isinstance(reply, EventStream)
        if not await reply.send_to(send) and not entry.is_lasting:
            answers.forget(entry)
    except Exception as error:
        if not isinstance(error, RequestError):
            log.exception("A reply could not be made")
        recording.refusal = error.failure if isinstance(error, RequestError) else INTERNAL_FAULT
        recording.write(b"", is_last=True)
        answers.forget(entry)
    finally:
        answers.on_made(entry)


class Playback(Response):
    def __init__(
        self, answers: AnswerStore, entry: Entry, position: int, keep_alive_seconds: float
    ) -> None:
        self._keep_alive_seconds = keep_alive_seconds
        self._answers = answers
        self._entry = entry
        self._reader = Reader(position, wants_ids=not entry.is_lasting)
        self._has_all = self._has_left = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        on_departure(scope, self._leave)
        keep_alive = KeepAlive(send, self._keep_alive_seconds, COMMENT_BETWEEN_IDS)
        try:
            with self._attending():
                self._has_all = await self._play(send, keep_alive.send)
        finally:
            keep_alive.stop()

    def _leave(self) -> None:
        self._has_left = True
        self._reader.has_news.set()

    async def copy_to(self, send: Send) -> None:
        """For another recording. That is no client, so the entry stays unread."""
        with self._attending():
            await self._play(send, send)

    @contextlib.contextmanager
    def _attending(self) -> Iterator[None]:
        entry = self._entry
        entry.recording.readers.add(self._reader)
        self._answers.on_arrival(entry)
        try:
            yield
        finally:
            entry.recording.leave(self._reader)
            self._answers.on_departure(entry, self._has_all)

    async def _play(self, send: Send, send_stream: Send) -> bool:
        recording, reader, has_begun = self._entry.recording, self._reader, False
        while not self._has_left:
            reader.has_news.clear()
            if recording.head and not has_begun:
                has_begun = True
                send = send_stream if recording.is_stream else send
                await send(recording.head)
            elif reader.position < recording.length:
                piece = recording.read(reader)
                await send({"type": "http.response.body", "body": piece, "more_body": True})
            elif recording.refusal:
                raise RequestError.of(recording.refusal)
            elif recording.is_complete:
                await send({"type": "http.response.body", "body": b""})
                return True
            else:
                await reader.has_news.wait()
        return False
