"""Writes to a connection with as few calls and packets as can be."""

import asyncio
from collections.abc import Awaitable

from starlette.types import Message, Send

# Beyond this, a sender may have to wait for the client.
MAX_UNSENT_BYTES = 32 * 1024


class Outlet:
    def __init__(self, transport: asyncio.WriteTransport) -> None:
        self._transport = transport
        self._head = b""

    @property
    def is_clear(self) -> bool:
        transport = self._transport
        return not transport.is_closing() and transport.get_write_buffer_size() < MAX_UNSENT_BYTES

    def write(self, data: bytes = b"") -> None:
        """A reply's head waits for its body, but only for this turn of the event loop."""
        if not self._head and data.startswith(b"HTTP/1.1 200"):
            self._head = data
            asyncio.get_running_loop().call_soon(self.write)
            return
        data, self._head = self._head + data, b""
        if data and not self._transport.is_closing():
            self._transport.write(data)


class ChunkShortcut:
    """Hypercorn takes each piece of an HTTP/1.1 stream through six layers, and changes no state.

    So only the head and the end go through it, and any piece that finds the client behind.
    """

    def __init__(self, outlet: Outlet, send: Send) -> None:
        self._outlet = outlet
        self._send = send
        self._is_chunked = False
        self._sent = asyncio.get_running_loop().create_future()
        self._sent.set_result(None)

    def send(self, message: Message) -> Awaitable[None]:
        if not message.get("more_body"):
            self._is_chunked = message.get("status") == 200 and all(
                name != b"content-length" for name, _ in message["headers"]
            )
        elif self._is_chunked and (body := message.get("body")) and self._outlet.is_clear:
            self._outlet.write(b"%x\r\n%b\r\n" % (len(body), body))
            return self._sent
        return self._send(message)
