"""One HTTP/1 connection. httptools parses its requests, which are answered in their order."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import unquote

import httptools
from starlette.responses import Response
from starlette.types import ASGIApp, Scope

from gateway import log
from gateway.http.config import HttpConfig
from gateway.http.exchange import Exchange
from gateway.http.unread_body import LINGER_SECONDS
from gateway.http.write_buffer import WriteBuffer

MAX_HEAD_BYTES = 64 * 1024  # also of a trailer
MAX_UNREAD_BYTES = 2**20
_FRAMING = (b"content-length", b"transfer-encoding")
_TOO_LONG = 431, f"The URL and the headers have more than {MAX_HEAD_BYTES} bytes."
_NO_HOST = 400, "A request must be HTTP/1.1 with one Host header, or HTTP/1.0."
_REFUSAL = (
    b"HTTP/1.1 %d \r\ncontent-type: text/plain\r\nconnection: close\r\ncontent-length: %d\r\n\r\n%b"
)


class Http1:
    def __init__(
        self,
        app: ASGIApp,
        of_connection: Scope,
        output: WriteBuffer,
        config: HttpConfig,
        set_idle: Callable[[bool], None],
        spawn: Callable[..., object],
    ) -> None:
        """`of_connection` is the part of each scope that is the same for every request."""
        self._app = app
        self._of_connection = of_connection
        self._output = output
        self._config = config
        self._set_idle = set_idle
        self._spawn = spawn
        self._parser: Any = httptools.HttpRequestParser(self)
        self._exchanges: deque[Exchange] = deque()  # the first is being answered
        self._receiving: Exchange | None = None
        self._target = b""
        self._headers: list[tuple[bytes, bytes]] = []
        self._head_bytes = 0  # read since a head or a piece of a body last ended
        self._refusal: tuple[int, str] | None = None  # it follows the replies that are owed
        self._is_closed = False
        self._may_read = asyncio.Event()
        self._lingering: asyncio.TimerHandle | None = None

    async def serve(self, data: bytes, read: Callable[[], Awaitable[bytes]]) -> None:
        try:
            while data:
                if not (self._refusal or self._is_closed):
                    self._parse(data)
                while self._is_full:
                    self._may_read.clear()
                    await self._may_read.wait()
                data = await read()
        finally:
            self.disconnect()

    def disconnect(self) -> None:
        self._is_closed = True
        self._may_read.set()
        if self._exchanges:
            self._exchanges[0].disconnect()

    # httptools calls these five.

    def on_url(self, piece: bytes) -> None:
        self._target += piece

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self._receiving:  # or it is a trailer, which must not pass for a header
            self._headers.append((name.lower(), value.rstrip(b" \t")))

    def on_headers_complete(self) -> None:
        may_be_long, self._head_bytes = self._head_bytes > MAX_HEAD_BYTES, 0
        if self._receiving:  # the head has been parsed again without its offer of an upgrade
            return
        parser, (path, _, query) = self._parser, self._target.partition(b"?")
        version, headers = parser.get_http_version(), self._headers
        target, self._target, self._headers = self._target, b"", []
        if may_be_long and len(target) + sum(len(n) + len(v) for n, v in headers) > MAX_HEAD_BYTES:
            self._refusal = _TOO_LONG
        hosts = [name for name, _ in headers].count(b"host")
        if version not in ("1.0", "1.1") or hosts > 1 or (version == "1.1" and not hosts):
            self._refusal = _NO_HOST
        if self._refusal:
            raise ValueError  # which stops the parser
        scope = {
            **self._of_connection,
            "http_version": version,
            "method": parser.get_method().decode(),
            "path": unquote(path.decode("ascii")),
            "raw_path": path,
            "query_string": query,
            "headers": headers,
        }
        keeps_alive = version == "1.1" and parser.should_keep_alive()
        self._receiving = Exchange(scope, keeps_alive, self._output, self._config, self._go_on)
        self._exchanges.append(self._receiving)
        if len(self._exchanges) == 1:
            self._start()

    def on_body(self, piece: bytes) -> None:
        assert self._receiving
        self._head_bytes = 0
        self._receiving.take_body(piece)

    def on_message_complete(self) -> None:
        assert self._receiving
        if not self._parser.should_upgrade():
            self._receiving.is_received = True
            self._receiving, self._target, self._head_bytes = None, b"", 0

    @property
    def _is_full(self) -> bool:
        exchanges = self._exchanges
        if not exchanges or self._is_closed:
            return False
        return len(exchanges) > 1 or (
            len(exchanges[0].unread) > MAX_UNREAD_BYTES and not exchanges[0].is_received
        )

    def _parse(self, data: bytes) -> None:
        self._head_bytes += len(data)
        try:
            while data:
                data = self._feed(data)
        except httptools.HttpParserError as error:
            self._refusal = self._refusal or (400, f"The request is not valid HTTP/1.1: {error}.")
        if self._head_bytes > MAX_HEAD_BYTES:
            self._refusal = self._refusal or _TOO_LONG
        if self._refusal:
            self._refuse()
        if self._exchanges:
            self._exchanges[0].wake_receiver()
            self._go_on()

    def _feed(self, data: bytes) -> bytes:
        """Gives what is still to be parsed."""
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            # No upgrade is taken up, but httptools skips the body of a request that offers one.
            assert self._receiving
            headers = self._receiving.scope["headers"]
            framing = [b"%b: %b\r\n" % header for header in headers if header[0] in _FRAMING]
            self._parser = httptools.HttpRequestParser(self)
            return b"".join([b"POST / HTTP/1.1\r\n", *framing, b"\r\n", data[upgrade.args[0] :]])
        return b""

    def _refuse(self) -> None:
        if broken := self._receiving:
            self._exchanges.pop()
            broken.disconnect()
        if broken and broken.has_begun:
            self._close()
        elif not self._exchanges:
            self._close(self._refusal)

    def _start(self) -> None:
        self._set_idle(False)
        self._spawn(self._answer, self._exchanges[0])

    async def _answer(self, exchange: Exchange) -> None:
        scope = exchange.scope
        if not exchange.is_received and _expects_continue(scope):
            self._output.write(b"HTTP/1.1 100 \r\n\r\n")
        try:
            await self._app(scope, exchange.receive, exchange.send)
        except Exception:
            log.exception("A request met a fault")
        if not exchange.has_begun:
            exchange.keeps_alive = False
            await Response(status_code=500)(scope, exchange.receive, exchange.send)
        elif not exchange.has_ended:
            exchange.end(is_whole=False)

    def _go_on(self) -> None:
        self._may_read.set()
        if not self._exchanges or not (first := self._exchanges[0]).has_ended:
            return
        if not (first.is_received or self._is_closed):
            # Closing at once would reset the connection before many clients have read the reply.
            loop = asyncio.get_running_loop()
            self._lingering = self._lingering or loop.call_later(LINGER_SECONDS, self._close)
            return
        if self._lingering:
            self._lingering.cancel()
            self._lingering = None
        self._exchanges.popleft()
        if not first.keeps_alive or self._is_closed:
            self._close()
        elif self._exchanges:
            self._start()
        elif self._refusal:
            self._close(self._refusal)
        else:
            self._set_idle(True)

    def _close(self, refusal: tuple[int, str] | None = None) -> None:
        if refusal:
            status, text = refusal[0], f"{refusal[1]}\n".encode()
            self._output.write(_REFUSAL % (status, len(text), text))
        self._exchanges.clear()
        self.disconnect()
        self._output.close()


def _expects_continue(scope: Scope) -> bool:
    expected = [value.lower() for name, value in scope["headers"] if name == b"expect"]
    return b"100-continue" in expected and scope["http_version"] == "1.1"
