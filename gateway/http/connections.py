"""Accepts connections, has Hypercorn speak HTTP on each, and cuts off clients that stop reading.

`hypercorn.asyncio.serve` is not used, as it gives no hold on a connection. What is used in its
place is not Hypercorn's public interface, which is why its minor version is pinned.
"""

import asyncio
import logging
import socket
import time
from collections.abc import Callable

import hypercorn.protocol
from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.asyncio.tcp_server import TCPServer
from hypercorn.asyncio.worker_context import WorkerContext
from starlette.types import ASGIApp, Receive, Scope, Send

from gateway.http.config import HttpConfig
from gateway.http.http2 import Http2
from gateway.http.listener import BACKLOG

log = logging.getLogger("headrace")

# Or the kernel would hold megabytes for each client that reads nothing, and hide that it does.
UNSENT_BYTES_IN_KERNEL = 128 * 1024


class Connections:
    def __init__(self, app: ASGIApp, send_timeout: float) -> None:
        self.open_requests = 0
        self._app = app
        self._config = HttpConfig(send_timeout)
        self._context = WorkerContext(max_requests=None)
        self._open: set[_Connection] = set()

    async def serve(self, listener: socket.socket) -> None:
        """Until cancelled."""
        hypercorn.protocol.H2Protocol = Http2  # type: ignore[attr-defined]
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, UNSENT_BYTES_IN_KERNEL)
        server = await asyncio.start_server(self._serve_one, sock=listener, backlog=BACKLOG)
        tick = min(1, self._config.send_timeout / 10)
        try:
            while True:
                await asyncio.sleep(tick)
                for connection in list(self._open):
                    connection.check_reader(tick, self._config.send_timeout)
        finally:
            server.close()

    async def fall_quiet(self, seconds: float, is_urgent: Callable[[], bool] = bool) -> None:
        """Wait until every reply has left, but for no more than `seconds`."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and not is_urgent():
            if not self.open_requests and not any(c.unsent_bytes for c in self._open):
                return
            await asyncio.sleep(0.02)

    async def close(self) -> None:
        for connection in self._open:
            connection.writer.transport.abort()
        await self.fall_quiet(1)

    async def _serve_one(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        app = ASGIWrapper(self._count)  # type: ignore[arg-type]
        loop = asyncio.get_running_loop()
        connection = _Connection(app, loop, self._config, self._context, {}, reader, writer)
        self._open.add(connection)
        try:
            await connection.run()
        finally:
            self._open.remove(connection)

    async def _count(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.open_requests += 1
        try:
            await self._app(scope, receive, send)
        finally:
            self.open_requests -= 1


class _Connection(TCPServer):
    _is_reading = True
    _unsent_before = 0
    _blocked_seconds = 0.0

    @property
    def unsent_bytes(self) -> int:
        return self.writer.transport.get_write_buffer_size()

    def check_reader(self, tick: float, limit: float) -> None:
        unsent = self.unsent_bytes
        is_blocked = 0 < self._unsent_before <= unsent
        self._blocked_seconds = self._blocked_seconds + tick if is_blocked else 0
        self._unsent_before = unsent
        if self._blocked_seconds >= limit:
            log.info("Cutting off a client that has read nothing for %g s", limit)
            self.writer.transport.abort()

    # Hypercorn would keep the socket of a client that has left, for the whole keep-alive time.

    async def _read_data(self) -> None:
        await super()._read_data()
        self._is_reading = False
        await self.idle_task.stop()

    async def _idle_timeout(self) -> None:
        if self._is_reading:
            await super()._idle_timeout()
