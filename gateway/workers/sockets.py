"""What the two ends' sockets have in common."""

import asyncio
import contextlib

import zmq
import zmq.asyncio

from gateway.workers.keys import LinkKey
from gateway.workers.messages import MAX_MESSAGE_BYTES

HEARTBEATS_PER_TIMEOUT = 10
# A message that has already come is read with no turn of the event loop.
MESSAGES_PER_TURN = 64


def open_socket(
    context: zmq.asyncio.Context, kind: int, address: str, timeout: float, key: LinkKey
) -> zmq.asyncio.Socket:
    """ZeroMQ's own thread keeps the heartbeat, so a busy event loop does not end the link."""
    socket = context.socket(kind)
    socket.curve_secretkey = key.secret.encode()
    socket.sndhwm = socket.rcvhwm = 0  # as in `shared.channels`, the windows are the bound
    socket.maxmsgsize = MAX_MESSAGE_BYTES
    socket.heartbeat_timeout = min(int(1000 * timeout), 2**31 - 1)
    socket.heartbeat_ivl = socket.getsockopt(zmq.HEARTBEAT_TIMEOUT) // HEARTBEATS_PER_TIMEOUT  # type: ignore[operator]
    socket.ipv6 = "[" in address
    socket.linger = 0
    return socket


def try_to_send(socket: zmq.asyncio.Socket, *frames: bytes) -> bool:
    """False if the connection has ended."""
    with contextlib.suppress(zmq.ZMQError):
        sent = socket.send_multipart(frames, zmq.DONTWAIT)
        assert isinstance(sent, asyncio.Future)
        sent.result()
        return True
    return False
