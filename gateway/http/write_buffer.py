"""Writes to a connection with as few calls and packets as can be."""

import asyncio
import contextlib

# Beyond this, a sender may have to wait for the client.
MAX_UNSENT_BYTES = 32 * 1024


class WriteBuffer:
    def __init__(self, writer: asyncio.StreamWriter) -> None:
        self._writer = writer
        self._transport = writer.transport
        self._held = b""

    def hold(self, data: bytes) -> None:
        """It leaves with the next write, or at the end of this turn of the event loop."""
        self._held += data
        asyncio.get_running_loop().call_soon(self.write)

    def write(self, data: bytes = b"") -> bool:
        """False if the sender should now call `drain`."""
        transport = self._transport
        if self._held:
            data, self._held = self._held + data, b""
        if transport.is_closing():
            return False
        if data:
            transport.write(data)
        return transport.get_write_buffer_size() < MAX_UNSENT_BYTES

    async def drain(self) -> bool:
        """False if the client has gone."""
        with contextlib.suppress(ConnectionError):
            await self._writer.drain()
            return True
        return False

    def close(self) -> None:
        self.write()
        self._writer.close()
