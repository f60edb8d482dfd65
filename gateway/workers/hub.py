"""The server's socket for workers on other machines."""

import asyncio
import itertools
import logging
import math
import socket
import time
from collections.abc import Callable
from functools import partial
from typing import Protocol
from urllib.parse import urlsplit

import msgspec
import zmq
import zmq.asyncio
from zmq.auth.asyncio import AsyncioAuthenticator
from zmq.utils.monitor import parse_monitor_message

from gateway import log
from gateway.workers.keys import LinkKey
from gateway.workers.messages import Dropped, Refused, Register, ToFront, ToNode
from gateway.workers.sockets import MESSAGES_PER_TURN, open_socket, try_to_send
from shared.control import CONTROL_VERSION
from shared.errors import StartError

TICK_SECONDS = 0.2
# Anyone can fail a handshake, and must not fill the log by it.
SECONDS_BETWEEN_COMPLAINTS = 10


Send = Callable[[ToNode], bool]  # false if the connection has ended


class Peer(Protocol):
    """What takes one connection's messages."""

    instance: str

    def take(self, message: ToFront) -> None: ...

    def tick(self, seconds: float) -> bool:
        """False if the connection is to be dropped."""

    def leave(self) -> None: ...


class Hub:
    """A node is one connection. One that returns is another node, so no gap can go unseen."""

    def __init__(
        self,
        address: str,
        timeout: float,
        key: LinkKey,
        admit: Callable[[Register, Send], Peer],
    ) -> None:
        """`admit` raises `StartError` with the reason for a refusal."""
        self._admit = admit
        self._nodes: dict[bytes, Peer] = {}
        self._encode = msgspec.msgpack.Encoder().encode
        self._decode = msgspec.msgpack.Decoder(ToFront).decode
        self._context = zmq.asyncio.Context()
        # It must start first: with no authenticator, ZeroMQ takes any client's key.
        self._authenticator = AsyncioAuthenticator(self._context, log=_UNHEARD)
        self._authenticator.start()
        self._authenticator.configure_curve_callback(credentials_provider=_OnlyKey(key.peer))
        self._socket = open_socket(self._context, zmq.ROUTER, address, timeout, key)
        self._socket.curve_server = self._socket.router_mandatory = True
        self._failures = self._socket.get_monitor_socket(
            zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
        )
        try:
            self._socket.bind(_numeric(address))
        except (OSError, zmq.ZMQError) as error:
            self._close()
            cause = str(error.strerror).partition(" (addr")[0]
            raise StartError(f"cannot accept workers on {address}: {cause}") from error
        self.address = self._socket.getsockopt_string(zmq.LAST_ENDPOINT)

    async def run(self) -> None:
        """Until cancelled."""
        log.info("Accepting workers on %s", self.address)
        try:
            async with asyncio.TaskGroup() as group:
                for work in (self._read, self._tick, self._complain):
                    group.create_task(work())
        finally:
            self._close()

    def _close(self) -> None:
        self._socket.disable_monitor()
        self._socket.close()
        self._authenticator.stop()
        self._context.destroy(linger=0)

    async def _read(self) -> None:
        for count in itertools.count():
            peer, *_, data = await self._socket.recv_multipart()
            try:
                self._take(peer, self._decode(data))
            except (StartError, msgspec.DecodeError) as error:
                self._refuse(peer, str(error))
            except Exception:
                log.exception("A worker's message could not be handled")
                self._refuse(peer, "the front met a fault, which is in its log")
            if count % MESSAGES_PER_TURN == 0:
                await asyncio.sleep(0)

    def _take(self, peer: bytes, message: ToFront) -> None:
        if node := self._nodes.get(peer):
            node.take(message)
        elif isinstance(message, Register):
            if message.protocol != CONTROL_VERSION:
                raise StartError(
                    f"the worker speaks protocol {message.protocol}, and the front "
                    f"{CONTROL_VERSION}: install the same version on both"
                )
            self._let_in(peer, message)

    def _let_in(self, peer: bytes, register: Register) -> None:
        for earlier, node in list(self._nodes.items()):
            if node.instance == register.instance:
                self._drop(earlier)
        self._nodes[peer] = self._admit(register, partial(self._send, peer))

    def _refuse(self, peer: bytes, reason: str) -> None:
        log.warning("A worker was refused: %s", reason)
        self._send(peer, Refused(reason))
        self._drop(peer)

    def _drop(self, peer: bytes) -> None:
        if node := self._nodes.pop(peer, None):
            self._send(peer, Dropped())
            node.leave()

    def _send(self, peer: bytes, message: ToNode) -> bool:
        return try_to_send(self._socket, peer, self._encode(message))

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            for peer, node in list(self._nodes.items()):
                if not node.tick(TICK_SECONDS):
                    self._drop(peer)

    async def _complain(self) -> None:
        complained_at = -math.inf
        while True:
            event = parse_monitor_message(await self._failures.recv_multipart())
            is_about_keys = event["event"] == zmq.EVENT_HANDSHAKE_FAILED_AUTH or (
                event["value"] == zmq.PROTOCOL_ERROR_ZMTP_CRYPTOGRAPHIC
            )
            if is_about_keys and time.monotonic() - complained_at > SECONDS_BETWEEN_COMPLAINTS:
                complained_at = time.monotonic()
                log.warning("A worker was refused: its --link-key does not go with the front's")


_UNHEARD = logging.Logger("zmq.auth", logging.CRITICAL)  # it would log every stranger


class _OnlyKey:
    def __init__(self, key: str) -> None:
        self._key = key.encode()

    def callback(self, domain: str, key: bytes) -> bool:
        return key == self._key


def _numeric(address: str) -> str:
    """ZeroMQ binds to no host name."""
    parts = urlsplit(address)
    if "[" in address:
        return address
    return f"tcp://{socket.gethostbyname(parts.hostname or '')}:{parts.port}"
