"""Sends the commonest HTTP/1.1 reply without the six layers that Hypercorn would take it through.

That reply is a 200 to a POST that has fully arrived. Hypercorn sends every other, and is told when
this one has ended.
"""

import asyncio
import re
from collections.abc import Awaitable
from typing import Any

import h11
from hypercorn.events import RawData
from hypercorn.protocol.events import StreamClosed
from hypercorn.protocol.h11 import STREAM_ID, H11Protocol
from hypercorn.protocol.http_stream import ASGIHTTPState, HTTPStream
from starlette.types import Message, Send

from gateway.http.outlet import Outlet

_PLAIN_LINES = re.compile(rb"(?:[a-z0-9-]++: [ -~]*+\r\n)*+")


class Shortcut:
    def __init__(self, outlet: Outlet, protocol: H11Protocol, send: Send) -> None:
        self._outlet = outlet
        self._protocol = protocol
        self._stream = protocol.stream
        self._long_way = send
        self._is_chunked = False
        self._held: tuple[Message, bytes, bytes] | None = None  # the start, its head and length
        self._sent = asyncio.get_running_loop().create_future()
        self._sent.set_result(None)

    def send(self, message: Message) -> Awaitable[None]:
        if self._is_chunked:
            body = message.get("body")
            chunk = b"%x\r\n%b\r\n" % (len(body), body) if body else b""
            if not message.get("more_body"):
                self._is_chunked = False
                return self._end(chunk + b"0\r\n\r\n")
            if not self._outlet.is_clear:
                return self._protocol.send(RawData(chunk))
            self._outlet.write(chunk)
            return self._sent
        if self._held:
            (start, head, length), self._held = self._held, None
            body = message.get("body", b"")
            if message.get("more_body") or length != b"%d" % len(body):
                return self._go_the_long_way(start, message)
            return self._end(head + body)
        if message.get("status") == 200 and self._start(message):
            return self._sent
        return self._long_way(message)

    def _start(self, start: Message) -> bool:
        connection: Any = self._protocol.connection
        headers = [*start["headers"], *self._protocol.config.response_headers("h11")]
        if connection.their_state is h11.MUST_CLOSE and connection.their_http_version == b"1.1":
            headers.append((b"connection", b"close"))
        elif connection.their_state is not h11.DONE:
            return False
        lines = b"".join([b"%b: %b\r\n" % header for header in headers])
        if lines.count(b"\n") != len(headers) or not _PLAIN_LINES.fullmatch(lines):
            return False
        head = b"HTTP/1.1 200 \r\n" + lines
        if length := dict(headers).get(b"content-length"):
            self._held = start, head + b"\r\n", length
        else:
            self._is_chunked = True
            self._tell_hypercorn(ASGIHTTPState.RESPONSE, h11.SEND_BODY)
            self._outlet.hold(head + b"transfer-encoding: chunked\r\n\r\n")
        return True

    async def _go_the_long_way(self, *messages: Message) -> None:
        for message in messages:
            await self._long_way(message)

    async def _end(self, data: bytes) -> None:
        self._tell_hypercorn(ASGIHTTPState.CLOSED, h11.SEND_BODY)
        await self._protocol.send(RawData(data))
        self._tell_hypercorn(ASGIHTTPState.CLOSED, h11.DONE)
        await self._protocol.stream_send(StreamClosed(STREAM_ID))

    def _tell_hypercorn(self, stream_state: ASGIHTTPState, our_state: type) -> None:
        if isinstance(self._stream, HTTPStream):
            self._stream.state = stream_state
        self._protocol.connection._cstate.states[h11.SERVER] = our_state  # type: ignore[union-attr]
