"""Accepts connections, has HTTP spoken on each, and cuts off clients that stop reading.

`hypercorn.asyncio.serve` is not used, as it gives no hold on a connection. What is used in its
place is not Hypercorn's public interface, which is why its minor version is pinned.
"""

import asyncio
import socket
import time
from collections.abc import Awaitable
from functools import partial

import hypercorn.protocol
from hypercorn.asyncio.tcp_server import MAX_RECV, TCPServer
from hypercorn.asyncio.worker_context import WorkerContext
from hypercorn.events import Closed, Event, RawData, Updated
from hypercorn.protocol import h2
from starlette.types import ASGIApp, Receive, Scope, Send

from gateway import log
from gateway.http.accepting import start_accepting
from gateway.http.config import HttpConfig
from gateway.http.disconnect import WatchedStream
from gateway.http.http1 import Http1
from gateway.http.http2 import Http2
from gateway.http.tls import Tls
from gateway.http.unread_body import DiscardUnreadBody
from gateway.http.write_buffer import WriteBuffer

# A client on a Unix socket has no address, and is on this machine.
_LOCAL = ("127.0.0.1", 0)
DRAIN_TICK_SECONDS = 0.25
# A client that is about to use an idle connection again would meet its closing with an error.
# Many give one up by themselves after 5 s.
DRAIN_IDLE_SECONDS = 7


class Connections:
    def __init__(self, app: ASGIApp, send_timeout: float) -> None:
        self.open_requests = 0
        self._app = partial(self.run_counted, app)
        self._app_for_http2 = partial(self.run_counted, DiscardUnreadBody(app))
        self._config = HttpConfig(send_timeout)
        self._context = WorkerContext(max_requests=None)
        self._open: set[_Connection] = set()
        self._server: asyncio.Server | None = None
        self._watching: asyncio.Task[None] | None = None

    async def start(self, listener: socket.socket, tls: Tls | None = None) -> None:
        hypercorn.protocol.H2Protocol = Http2  # type: ignore[attr-defined]
        h2.HTTPStream = WatchedStream  # type: ignore[attr-defined]
        self._server = await start_accepting(listener, tls, self._serve_one)
        self._watching = asyncio.create_task(self._watch())

    def stop_accepting(self) -> None:
        if self._server:
            self._server.close()

    async def drain(self, seconds: float) -> None:
        """Return when no connection is left, having closed each at a moment that costs nothing."""
        started = time.monotonic()
        while time.monotonic() < started + seconds:
            await asyncio.sleep(DRAIN_TICK_SECONDS)  # one may be in its TLS handshake
            if not (self._open or self.open_requests):
                return
            for connection in list(self._open):
                connection.wind_down(is_late=time.monotonic() > started + seconds / 2)

    async def run_counted(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        self.open_requests += 1
        try:
            await app(scope, receive, send)
        finally:
            self.open_requests -= 1

    async def _watch(self) -> None:
        tick = min(1, self._config.send_timeout / 10)
        while True:
            await asyncio.sleep(tick)
            for connection in list(self._open):
                connection.check_reader(tick, self._config.send_timeout)
                connection.check_disconnect()
                connection.idle_task.tick(tick, self._config.keep_alive_timeout)

    async def wait_until_idle(self, seconds: float) -> None:
        """Wait until every reply has left, but for no more than `seconds`."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            if not self.open_requests and not any(c.unsent_bytes for c in self._open):
                return
            await asyncio.sleep(0.02)

    async def close(self) -> None:
        self.stop_accepting()
        if self._watching:
            self._watching.cancel()
        for connection in self._open:
            connection.raw_transport.abort()
        await self.wait_until_idle(1)

    async def _serve_one(
        self,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        raw_transport: asyncio.Transport,
    ) -> None:
        def app(scope: Scope, receive: Receive, send: Send, *_: object) -> Awaitable[None]:
            if scope["client"] is None:
                scope["client"] = scope["server"] = _LOCAL
            return self._app_for_http2(scope, receive, send)

        loop = asyncio.get_running_loop()
        connection = _Connection(app, loop, self._config, self._context, {}, reader, writer)  # type: ignore[arg-type]
        connection.write_buffer, connection.idle_task = WriteBuffer(writer), _IdleTime(writer)
        connection.raw_transport, connection.http1_app = raw_transport, self._app
        self._open.add(connection)
        try:
            await connection.run()
        except OSError as error:  # TLS has many ways to end badly, and all are the client's doing
            log.debug("A connection ended with: %r", error)
        finally:
            self._open.remove(connection)


class _IdleTime:
    """In place of Hypercorn's timer, which starts and cancels two tasks for every request."""

    def __init__(self, writer: asyncio.StreamWriter) -> None:
        self._writer = writer
        self.seconds: float | None = None

    async def restart(self, *_: object) -> None:
        self.seconds = 0

    async def stop(self) -> None:
        self.seconds = None

    def set(self, is_idle: bool) -> None:
        self.seconds = 0 if is_idle else None

    def tick(self, seconds: float, limit: float) -> None:
        if self.seconds is not None:
            self.seconds += seconds
            if self.seconds >= limit:
                self._writer.close()


class _Connection(TCPServer):
    write_buffer: WriteBuffer
    raw_transport: asyncio.Transport
    idle_task: _IdleTime  # type: ignore[assignment]
    http1_app: ASGIApp
    config: HttpConfig
    _http1: Http1 | None = None
    _unsent_before = 0
    _blocked_seconds = 0.0
    _is_told_to_go = False

    @property
    def unsent_bytes(self) -> int:
        return self.raw_transport.get_write_buffer_size()

    def check_reader(self, tick: float, limit: float) -> None:
        unsent = self.unsent_bytes
        awaits_close = not unsent and self.writer.is_closing()  # TLS waits for the client's
        is_blocked = awaits_close or 0 < self._unsent_before <= unsent
        self._blocked_seconds = self._blocked_seconds + tick if is_blocked else 0
        self._unsent_before = unsent
        if self._blocked_seconds >= limit:
            log.info("Cutting off a client that has read nothing for %g s", limit)
            self.raw_transport.abort()

    def wind_down(self, is_late: bool) -> None:
        idle_seconds, protocol = self.idle_task.seconds, getattr(self, "protocol", None)
        if protocol and isinstance(protocol.protocol, Http2):
            if protocol.protocol.idle or (is_late and not self._is_told_to_go):
                self._is_told_to_go = True
                self.write_buffer.write(protocol.protocol.go_away())
            if protocol.protocol.idle:
                self.writer.close()
        elif idle_seconds is not None and idle_seconds >= DRAIN_IDLE_SECONDS:
            self.writer.close()

    def check_disconnect(self) -> None:
        """After a pipelined request nothing more is read, and so the end would be missed."""
        if self._http1 and (self.raw_transport.is_closing() or self.reader._eof):  # type: ignore[attr-defined]
            self._http1.disconnect()

    async def protocol_send(self, event: Event) -> None:
        if isinstance(event, RawData):
            if not (self.write_buffer.write(event.data) or await self.write_buffer.drain()):
                await self.protocol.handle(Closed())
        elif isinstance(event, Updated):
            self.idle_task.set(event.idle)
        else:
            await super().protocol_send(event)

    async def _read_data(self) -> None:
        """HTTP/2 is chosen through ALPN, or begins with its preface. Hypercorn speaks that."""
        wrapper, data = self.protocol, b""
        if isinstance(wrapper.protocol, Http2) or (data := await self._read()).startswith(b"PRI "):
            if data:
                await wrapper.handle(RawData(data))
            return await super()._read_data()
        scope = {
            "type": "http",
            "asgi": {"spec_version": "2.1", "version": "3.0"},
            "scheme": "https" if wrapper.ssl else "http",
            "root_path": "",
            "client": wrapper.client or _LOCAL,
            "server": wrapper.server or _LOCAL,
        }
        self._http1 = Http1(
            *(self.http1_app, scope, self.write_buffer, self.config),
            set_idle=self.idle_task.set,
            spawn=self._task_group.spawn,
        )
        return await self._http1.serve(data, self._read)

    async def _read(self) -> bytes:
        try:
            return await self.reader.read(MAX_RECV)
        except OSError:
            return b""
