"""One-way ZeroMQ channels for wire messages. Each belongs to the one thread that uses it.

Neither end has a high-water mark, so a send never blocks or drops. What is in flight is
bounded by the front's limit on queued jobs and by each worker's window.
"""

import contextlib
from typing import Any, Generic, TypeVar

import msgspec
import zmq

T = TypeVar("T")

# The two ends of a session are told of it at the same moment, so one often connects too early.
RECONNECT_MS = 10


class Sender(Generic[T]):
    """Holds what is sent until the other end is there."""

    def __init__(self, address: str) -> None:
        self._socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.PUSH)
        self._socket.set(zmq.SNDHWM, 0)
        self._socket.set(zmq.RECONNECT_IVL, RECONNECT_MS)
        self._socket.connect(address)
        self._encode = msgspec.msgpack.Encoder().encode

    def send(self, message: T) -> None:
        self._socket.send(self._encode(message))

    def close(self, linger_ms: int = 0) -> None:
        self._socket.close(linger_ms)


class Receiver(Generic[T]):
    def __init__(self, address: str, message_type: Any) -> None:
        self._socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.PULL)
        self._socket.set(zmq.RCVHWM, 0)
        self._socket.bind(address)
        self._decode = msgspec.msgpack.Decoder(message_type).decode

    def listen(self, address: str, is_wanted: bool) -> None:
        """Begin or cease to receive at a further address."""
        # If its folder has been removed, the supervisor opens another session.
        with contextlib.suppress(zmq.ZMQError):
            (self._socket.bind if is_wanted else self._socket.unbind)(address)

    def receive(self) -> T:
        message: T = self._decode(self._socket.recv())
        return message

    @property
    def has_more(self) -> bool:
        return bool(self._socket.poll(0))

    def close(self) -> None:
        self._socket.close(linger=0)
