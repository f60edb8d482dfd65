"""Hypercorn's HTTP/1.1, with a faster path for the commonest request."""

import asyncio
import re
from collections.abc import Awaitable
from typing import Any

import h11
from h11._state import _SWITCH_UPGRADE
from hypercorn.events import RawData
from hypercorn.protocol.events import Request, StreamClosed
from hypercorn.protocol.h11 import STREAM_ID, H11Protocol
from hypercorn.protocol.http_stream import ASGIHTTPState, HTTPStream
from starlette.types import Message, Send

from gateway.http.disconnect import WatchedStream

# Beyond this, a sender may have to wait for the client.
MAX_UNSENT_BYTES = 32 * 1024
_PLAIN_LINES = re.compile(rb"(?:[a-z0-9-]++: [ -~]*+\r\n)*+")


class Http1(H11Protocol):
    """It does not search a POST's headers for an upgrade, which a POST cannot be."""

    async def _check_protocol(self, event: h11.Request) -> None:
        if event.method != b"POST":
            await super()._check_protocol(event)
            return
        # While an upgrade is on offer, h11 reads nothing after the body, not even the end.
        self.connection._cstate.pending_switch_proposals.discard(_SWITCH_UPGRADE)  # type: ignore[union-attr]

    async def _create_stream(self, request: h11.Request) -> None:
        if request.method != b"POST":
            await super()._create_stream(request)
            return
        self.stream = WatchedStream(
            self.app,
            self.config,
            self.context,
            self.task_group,
            self.ssl,
            self.client,
            self.server,
            self.stream_send,
            STREAM_ID,
        )
        headers = [(name.lower(), value) for name, value in request.headers.raw_items()]
        version, state = request.http_version.decode(), self.connection_state
        await self.stream.handle(
            Request(STREAM_ID, headers, version, "POST", request.target, state)
        )


class WriteBuffer:
    """Writes to a connection with as few calls and packets as can be."""

    def __init__(self, transport: asyncio.WriteTransport) -> None:
        self._transport = transport
        self._held = b""

    @property
    def is_clear(self) -> bool:
        transport = self._transport
        return not transport.is_closing() and transport.get_write_buffer_size() < MAX_UNSENT_BYTES

    def hold(self, data: bytes) -> None:
        """It leaves with the next write, or at the end of this turn of the event loop."""
        self._held += data
        asyncio.get_running_loop().call_soon(self.write)

    def write(self, data: bytes = b"") -> None:
        data, self._held = self._held + data, b""
        if data and not self._transport.is_closing():
            self._transport.write(data)


class FastResponseWriter:
    """Sends a 200 to a POST that has fully arrived, without Hypercorn's six layers.

    Hypercorn sends every other reply, and is told when this one has ended.
    """

    def __init__(self, write_buffer: WriteBuffer, protocol: H11Protocol, send: Send) -> None:
        self._write_buffer = write_buffer
        self._protocol = protocol
        self._stream = protocol.stream
        self._hypercorn_send = send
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
            if not self._write_buffer.is_clear:
                return self._protocol.send(RawData(chunk))
            self._write_buffer.write(chunk)
            return self._sent
        if self._held:
            (start, head, length), self._held = self._held, None
            body = message.get("body", b"")
            if message.get("more_body") or length != b"%d" % len(body):
                return self._send_through_hypercorn(start, message)
            return self._end(head + body)
        if message.get("status") == 200 and self._start(message):
            return self._sent
        return self._hypercorn_send(message)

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
            self._write_buffer.hold(head + b"transfer-encoding: chunked\r\n\r\n")
        return True

    async def _send_through_hypercorn(self, *messages: Message) -> None:
        for message in messages:
            await self._hypercorn_send(message)

    async def _end(self, data: bytes) -> None:
        self._tell_hypercorn(ASGIHTTPState.CLOSED, h11.SEND_BODY)
        await self._protocol.send(RawData(data))
        self._tell_hypercorn(ASGIHTTPState.CLOSED, h11.DONE)
        await self._protocol.stream_send(StreamClosed(STREAM_ID))

    def _tell_hypercorn(self, stream_state: ASGIHTTPState, our_state: type) -> None:
        if isinstance(self._stream, HTTPStream):
            self._stream.state = stream_state
        self._protocol.connection._cstate.states[h11.SERVER] = our_state  # type: ignore[union-attr]
