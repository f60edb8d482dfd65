"""Gives each accepted connection its streams, through TLS if the server has that."""

import asyncio
import math
import socket
from collections.abc import Awaitable, Callable
from typing import Any

from uvloop.loop import SSLProtocol  # type: ignore[attr-defined]

from gateway.http.listener import BACKLOG
from gateway.http.tls import Tls

HANDSHAKE_SECONDS = 30

# The last argument is the connection's own transport, which is below any TLS.
Serve = Callable[[asyncio.StreamReader, asyncio.StreamWriter, asyncio.Transport], Awaitable[None]]


async def start_accepting(listener: socket.socket, tls: Tls | None, serve: Serve) -> asyncio.Server:
    loop = asyncio.get_running_loop()

    def plain() -> Any:
        return _streams(lambda reader, writer: serve(reader, writer, writer.transport))

    def encrypted() -> Any:
        assert tls
        layer: _TlsLayer = _TlsLayer(
            loop,
            _streams(lambda reader, writer: serve(reader, writer, layer.raw_transport)),
            tls.context,
            waiter=None,
            server_side=True,
            ssl_handshake_timeout=HANDSHAKE_SECONDS,
            # It would also cut off a client that is still reading. `Connections` keeps the time.
            ssl_shutdown_timeout=math.inf,
        )
        return layer

    factory = encrypted if tls else plain
    if listener.family == socket.AF_UNIX:
        # The socket's file is the supervisor's, and the next front needs it.
        keep_file: dict[str, Any] = {"cleanup_socket": False}
        return await loop.create_unix_server(factory, sock=listener, backlog=BACKLOG, **keep_file)
    return await loop.create_server(factory, sock=listener, backlog=BACKLOG)


def _streams(on_connection: Any) -> asyncio.StreamReaderProtocol:
    return asyncio.StreamReaderProtocol(asyncio.StreamReader(), on_connection)


class _TlsLayer(SSLProtocol):  # type: ignore[misc]
    """With `ssl=`, uvloop would hide the transport in which a slow client's bytes wait."""

    raw_transport: asyncio.Transport

    def connection_made(self, transport: asyncio.Transport) -> None:
        self.raw_transport = transport
        super().connection_made(transport)
