"""Messages on a stream socket, each as its length and then its msgpack."""

import asyncio
import contextlib
import socket
import struct
import threading
from typing import Any, Generic, Self, TypeVar

import msgspec

In = TypeVar("In")
Out = TypeVar("Out")

_LENGTH = struct.Struct("!I")


def _frame(message: object) -> bytes:
    data = msgspec.msgpack.encode(message)
    return _LENGTH.pack(len(data)) + data


class BlockingFrames:
    """Any thread may send, and one may receive."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._read = connection.makefile("rb").read
        self._sending = threading.Lock()

    def send(self, message: object) -> None:
        with self._sending:
            self._connection.sendall(_frame(message))

    def receive(self, kind: Any) -> Any:
        """Raises `EOFError` once the other end has closed."""
        if len(head := self._read(_LENGTH.size)) < _LENGTH.size:
            raise EOFError
        return msgspec.msgpack.decode(self._read(*_LENGTH.unpack(head)), type=kind)


class Frames(Generic[In, Out]):
    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, kind: Any = Any
    ) -> None:
        self._reader = reader
        self._writer = writer
        self._decode = msgspec.msgpack.Decoder(kind).decode

    @classmethod
    async def on(cls, connection: socket.socket, kind: Any) -> Self:
        return cls(*await asyncio.open_unix_connection(sock=connection), kind)

    def send(self, message: Out) -> None:
        """It is dropped if the other end has gone, which `receive` tells."""
        if not self._writer.is_closing():
            self._writer.write(_frame(message))

    async def drain(self) -> None:
        """Wait for an end that reads slowly."""
        with contextlib.suppress(ConnectionError):
            await self._writer.drain()

    async def receive(self) -> In | None:
        """None once the other end has closed."""
        try:
            head = await self._reader.readexactly(_LENGTH.size)
            message: In = self._decode(await self._reader.readexactly(*_LENGTH.unpack(head)))
        except (EOFError, ConnectionError):
            return None
        return message

    def close(self) -> None:
        self._writer.close()
