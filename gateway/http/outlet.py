"""Writes to a connection with as few calls and packets as can be."""

import asyncio

# Beyond this, a sender may have to wait for the client.
MAX_UNSENT_BYTES = 32 * 1024


class Outlet:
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
