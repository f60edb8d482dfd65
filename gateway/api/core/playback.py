"""Sends a reply from its record, to a client that may already have part of it."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from gateway.api.core.connection import COMMENT_BETWEEN_IDS, KeepAlive, OnDisconnect
from gateway.api.core.reply import CLIENT_LEFT, EventStream, Reply
from gateway.requests.records.cursor import Cursor, CutOffError
from shared.errors import RequestError

_EVENT_END = b"\n\n"


class Place(NamedTuple):
    """Of an event. A record encodes to the same events each time."""

    id: str  # the record, the entry that the event came from, and which of its events it is
    number: int  # among all of the stream's


class LastSeen(NamedTuple):
    is_at: Callable[[Place], bool]
    if_unknown: RequestError


class Playback(Response):
    def __init__(
        self,
        reply: Reply,
        cursor: Cursor,
        keep_alive_seconds: float,
        has_ids: bool = False,
        last_seen: LastSeen | None = None,
    ) -> None:
        reply.source = cursor
        self._reply = reply
        self._cursor = cursor
        self._keep_alive_seconds = keep_alive_seconds
        self._has_ids = has_ids
        self._last_seen = last_seen  # until it has been passed
        self._head: Message | None = None  # it waits for that, so that a wrong place is refused
        self._count = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not isinstance(reply := self._reply, EventStream):
            if self._last_seen:
                raise self._last_seen.if_unknown
            await reply(scope, receive, send)
            return
        filler = COMMENT_BETWEEN_IDS if self._has_ids else reply.filler
        keep_alive = KeepAlive(send, self._keep_alive_seconds, filler)
        try:
            with (
                contextlib.suppress(CutOffError),
                OnDisconnect(receive, lambda: self._cursor.cancel(CLIENT_LEFT)),
            ):
                await reply.send_to(lambda message: self._send(message, keep_alive.send))
        finally:
            keep_alive.stop()

    async def _send(self, message: Message, send: Send) -> None:
        if message["type"] == "http.response.start":
            self._head = message
            return
        if self._has_ids or self._last_seen:
            message = {**message, "body": b"".join(self._unseen(message["body"]))}
        if last_seen := self._last_seen:
            if not message.get("more_body") or not await self._cursor.is_behind():
                raise last_seen.if_unknown
            return
        if head := self._head:
            self._head = None
            await send(head)
        await send(message)

    def _unseen(self, body: bytes) -> list[bytes]:
        cursor, events = self._cursor, []
        name = short_name(cursor.record) if cursor.can_be_resumed else "gone"
        for index, event in enumerate(body.split(_EVENT_END)[:-1]):
            place = Place(f"{name}-{cursor.position}.{index}", self._count)
            self._count += 1
            if self._last_seen:
                self._last_seen = None if self._last_seen.is_at(place) else self._last_seen
            elif self._has_ids and not cursor.has_broken_off:
                events.append(b"id: %b\n%b\n\n" % (place.id.encode(), event))
            else:
                events.append(event + _EVENT_END)
        return events


def short_name(record: str) -> str:
    return record[:12]
