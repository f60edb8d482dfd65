"""Carries a session across the link, so that its front and its worker each see local sockets."""

import asyncio
import contextlib
from collections.abc import Callable

import zmq

from gateway.workers.sockets import MESSAGES_PER_TURN
from shared.channels import RECONNECT_MS


class Tunnel:
    """One end. It stands in for the process at the other."""

    def __init__(self, inbound: str, outbound: str, forward: Callable[[bytes], object]) -> None:
        self._forward = forward
        self._loop = asyncio.get_running_loop()
        self._in: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.PULL)
        self._out: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.PUSH)
        self._in.set(zmq.RCVHWM, 0)
        self._out.set(zmq.SNDHWM, 0)
        self._out.set(zmq.RECONNECT_IVL, RECONNECT_MS)
        with contextlib.suppress(zmq.ZMQError):  # its folder has gone, so it will be opened anew
            self._in.bind(inbound)
        self._out.connect(outbound)
        self._loop.add_reader(self._in.fileno(), self._read)
        self._read()

    def deliver(self, data: bytes) -> None:
        self._out.send(data)

    def close(self) -> None:
        self._loop.remove_reader(self._in.fileno())
        self._in.close(linger=0)
        self._out.close(linger=0)

    def _read(self) -> None:
        """ZeroMQ's descriptor tells of new messages only once the socket has been emptied."""
        with contextlib.suppress(zmq.Again):
            for _ in range(MESSAGES_PER_TURN):
                if self._in.closed:
                    return
                self._forward(self._in.recv(zmq.DONTWAIT))
            self._loop.call_soon(self._read)
