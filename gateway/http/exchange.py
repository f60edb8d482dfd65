"""One HTTP/1 request and its reply, as ASGI's `receive` and `send`."""

import asyncio
from collections.abc import Awaitable, Callable

from starlette.types import Message, Scope

from gateway.http.config import HttpConfig
from gateway.http.write_buffer import WriteBuffer

_DISCONNECT = {"type": "http.disconnect"}
_CLOSE = (b"connection", b"close")


class Exchange:
    def __init__(
        self,
        scope: Scope,
        keeps_alive: bool,
        output: WriteBuffer,
        config: HttpConfig,
        on_change: Callable[[], None],
    ) -> None:
        """`on_change` is called when the reply ends, and when the app takes part of a body."""
        self.scope = scope
        self.keeps_alive = keeps_alive
        self.is_received = self.has_begun = self.has_ended = False
        self.unread = bytearray()  # of the body
        self._output = output
        self._config = config
        self._on_change = on_change
        self._is_read = self._is_disconnected = self._is_chunked = False
        self._has_body = scope["method"] != "HEAD"
        self._owed_bytes: int | None = None
        self._loop = asyncio.get_running_loop()
        self._receiver: asyncio.Future[Message] | None = None
        self._sent = self._loop.create_future()
        self._sent.set_result(None)

    def take_body(self, piece: bytes) -> None:
        if not self.has_ended:
            self.unread += piece

    def disconnect(self) -> None:
        self._is_disconnected = True
        self.wake_receiver()

    def receive(self) -> asyncio.Future[Message]:
        """A plain future, so that to wait for a disconnect takes no task."""
        self._receiver = receiver = self._loop.create_future()
        self.wake_receiver()
        return receiver

    def wake_receiver(self) -> None:
        if (receiver := self._receiver) is None or receiver.done():
            return
        if not self._is_read and (self.unread or self.is_received):
            body, self._is_read = bytes(self.unread), self.is_received
            self.unread.clear()
            receiver.set_result(
                {"type": "http.request", "body": body, "more_body": not self._is_read}
            )
            if not self._is_read:
                self._on_change()
        elif self._is_disconnected and not self.has_ended:
            receiver.set_result(_DISCONNECT)

    def send(self, message: Message) -> Awaitable[None]:
        if not self.has_begun:
            self._begin(message["status"], [*message.get("headers", ())])
            return self._sent
        if self.has_ended:
            raise RuntimeError("the reply has already ended")
        body = message.get("body", b"") if self._has_body else b""
        if self._is_chunked:
            body = b"%x\r\n%b\r\n" % (len(body), body) if body else b""
        elif self._owed_bytes is not None:
            self._owed_bytes -= len(body)
            if self._owed_bytes < 0:
                raise RuntimeError("the reply is longer than its Content-Length")
        if message.get("more_body"):
            return self._sent if self._output.write(body) else self._drain()
        if not self._output.write(body + b"0\r\n\r\n" if self._is_chunked else body):
            return self._drain_and_end()
        self.end(is_whole=not self._owed_bytes)
        return self._sent

    def end(self, is_whole: bool) -> None:
        """A client can tell that a reply was cut off only if the connection then closes."""
        self.has_ended = True
        self.keeps_alive &= is_whole
        self.unread.clear()
        self._on_change()

    def _begin(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        self._has_body &= status not in (204, 304)
        length = dict(headers).get(b"content-length") if self._has_body else b"0"
        if length is not None:
            self._owed_bytes = int(length)
        elif self.scope["http_version"] == "1.1":
            self._is_chunked = True
            headers.append((b"transfer-encoding", b"chunked"))
        if _CLOSE in headers:
            self.keeps_alive = False
        elif not self.keeps_alive:
            headers.append(_CLOSE)
        headers += self._config.response_headers("h11")
        lines = b"".join([b"%b: %b\r\n" % header for header in headers])
        if not lines.count(b"\n") == lines.count(b"\r") == len(headers):
            raise ValueError("a header of the reply has a line break")
        self.has_begun = True
        self._output.hold(b"HTTP/1.1 %d \r\n%b\r\n" % (status, lines))

    async def _drain(self) -> None:
        if not await self._output.drain():
            self.disconnect()

    async def _drain_and_end(self) -> None:
        await self._output.drain()
        self.end(is_whole=not self._owed_bytes)
