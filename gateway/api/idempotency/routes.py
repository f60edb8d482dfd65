"""Makes a generating route safe to retry: its reply is recorded, and clients read the record."""

import asyncio
import hashlib
import logging
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from gateway.api.body import read_fields
from gateway.api.caller import Caller
from gateway.api.idempotency.recording import Reader
from gateway.api.idempotency.store import Entry, KeyStore
from gateway.api.keep_alive import COMMENT_BETWEEN_IDS, KeepAlive
from gateway.api.reply import Endpoint, EventStream, Reply
from shared.errors import INTERNAL_FAULT, ErrorCode, RequestError, invalid

log = logging.getLogger("headrace")

MAX_KEY_LENGTH = 255


async def retriable(
    keys: KeyStore, endpoint: Endpoint, caller: Caller, request: Request
) -> Response:
    fields = await read_fields(request)
    key = request.headers.get("idempotency-key", "").strip('"')
    last_event = request.headers.get("last-event-id")
    if not key:
        if last_event:
            raise invalid(None, "`Last-Event-ID` needs the first request's `Idempotency-Key`.")
        return await endpoint(caller, fields)
    if len(key) > MAX_KEY_LENGTH:
        raise invalid(None, f"`Idempotency-Key` is longer than {MAX_KEY_LENGTH} characters.")
    key = f"{caller.key.tenant.name}\0{key}"  # no other API key can reach it
    fingerprint = _fingerprint(request.scope["path"], fields)
    entry = keys.find(key, fingerprint)
    if last_event:
        return _Playback(keys, *_place_of(entry, last_event), caller.keep_alive_seconds)
    if entry is None:
        entry = keys.create(key, fingerprint)
        entry.maker = asyncio.create_task(_record(keys, entry, endpoint(caller, fields)))
    return _Playback(keys, entry, 0, caller.keep_alive_seconds)


def _fingerprint(path: str, fields: dict[str, Any]) -> bytes:
    try:
        return hashlib.sha256(msgspec.json.encode([path, fields], order="sorted")).digest()
    except RecursionError:
        raise invalid(None, "The body is nested too deeply.") from None


def _place_of(entry: Entry | None, last_event: str) -> tuple[Entry, int]:
    position = entry.recording.position_after(last_event) if entry else None
    if entry is None or position is None:
        raise RequestError(
            ErrorCode.STREAM_GONE,
            "This server holds no stream with that `Idempotency-Key` and `Last-Event-ID`. To get "
            "a whole answer, send the request without `Last-Event-ID`.",
        )
    return entry, position


async def _record(keys: KeyStore, entry: Entry, making_reply: Awaitable[Reply]) -> None:
    recording = entry.recording

    async def send(message: Message) -> None:
        if message["type"] == "http.response.start":
            recording.head = message
            recording.write(b"", is_last=False)
            return
        is_kept = keys.grow(entry, len(message["body"]))
        recording.write(message["body"], is_last=not message.get("more_body"))
        if not is_kept:
            if not recording.readers:
                raise asyncio.CancelledError
            await recording.discard_when_read()

    # A failure is not kept, so that a retry gets a new try.
    try:
        reply = await making_reply
        recording.is_stream = isinstance(reply, EventStream)
        if not await reply.send_to(send):
            keys.forget(entry)
    except Exception as error:
        if not isinstance(error, RequestError):
            log.exception("A reply could not be made")
        recording.refusal = error.failure if isinstance(error, RequestError) else INTERNAL_FAULT
        recording.write(b"", is_last=True)
        keys.forget(entry)
    finally:
        entry.maker = None


class _Playback(Response):
    def __init__(
        self, keys: KeyStore, entry: Entry, position: int, keep_alive_seconds: float
    ) -> None:
        self._keep_alive_seconds = keep_alive_seconds
        self._keys = keys
        self._entry = entry
        self._reader = Reader(position)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        entry, reader, has_all = self._entry, self._reader, False
        entry.recording.readers.add(reader)
        self._keys.on_arrival(entry)
        # The body is read, so the only message left to come says that the client has gone.
        leaving = asyncio.ensure_future(receive())
        leaving.add_done_callback(lambda _: reader.has_news.set())
        keep_alive = KeepAlive(send, self._keep_alive_seconds, COMMENT_BETWEEN_IDS)
        try:
            has_all = await self._play(send, keep_alive.send, has_left=leaving.done)
        finally:
            keep_alive.stop()
            leaving.cancel()
            entry.recording.leave(reader)
            self._keys.on_departure(entry, has_all)

    async def _play(self, send: Send, send_stream: Send, has_left: Callable[[], bool]) -> bool:
        recording, reader, has_begun = self._entry.recording, self._reader, False
        while not has_left():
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
                await send({"type": "http.response.body"})
                return True
            else:
                await reader.has_news.wait()
        return False
