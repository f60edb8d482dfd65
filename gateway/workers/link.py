"""A worker's connection to its front."""

import asyncio
import contextlib
import itertools
from collections.abc import Callable
from typing import NoReturn
from urllib.parse import urlsplit

import msgspec
import zmq
import zmq.asyncio
from zmq.utils.monitor import parse_monitor_message

from gateway import log
from gateway.workers.keys import LinkKey
from gateway.workers.messages import Dropped, Refused, Register, ToFront, ToNode
from gateway.workers.sockets import MESSAGES_PER_TURN, open_socket, try_to_send
from shared.errors import StartError

RETRY_SECONDS = 0.5
# A front that cannot read a greeting hangs up without a word, but so does one that is stopping.
HANG_UPS_FOR_WRONG_KEY = 3

_WRONG_KEY = "the front refused this worker: its --link-key does not go with the front's"


class Link:
    """ZeroMQ is not left to reconnect, as it would hide that messages were lost in between."""

    def __init__(self, address: str, timeout: float, key: LinkKey, register: Register) -> None:
        self._address = address
        self._timeout = timeout
        self._key = key
        self._register = register
        self._socket: zmq.asyncio.Socket | None = None
        self._is_answered = False
        self._encode = msgspec.msgpack.Encoder().encode
        self._decode = msgspec.msgpack.Decoder(ToNode).decode

    def send(self, message: ToFront) -> None:
        if self._socket:
            try_to_send(self._socket, self._encode(message))

    async def run(self, take: Callable[[ToNode], None], on_loss: Callable[[], None]) -> NoReturn:
        """Raises `StartError` if the front refuses this worker."""
        address, hang_ups, last_trouble = self._address, 0, None
        has_joined = False
        while True:
            was_hung_up_on = await self._connect_once(take)
            hang_ups = hang_ups + 1 if was_hung_up_on and await self._speaks_zeromq() else 0
            if hang_ups == HANG_UPS_FOR_WRONG_KEY:
                if not has_joined:
                    raise StartError(_WRONG_KEY)
                log.warning("The front keeps hanging up. It may have new keys")
            if self._is_answered:
                has_joined = True
                log.warning("The link to the front at %s has ended", address)
                on_loss()
                last_trouble = None
            elif not hang_ups and last_trouble != was_hung_up_on:
                last_trouble = was_hung_up_on
                hint = " (something else answers there)" if was_hung_up_on else ""
                log.info("Waiting for a front with --accept-workers at %s%s", address, hint)
            await asyncio.sleep(RETRY_SECONDS)

    async def _connect_once(self, take: Callable[[ToNode], None]) -> bool:
        """Until the connection ends. True if that was in its handshake."""
        self._is_answered = False
        context = zmq.asyncio.Context.instance()
        with open_socket(context, zmq.DEALER, self._address, self._timeout, self._key) as socket:
            socket.curve_publickey = zmq.curve_public(self._key.secret.encode())
            socket.curve_serverkey = self._key.peer.encode()
            socket.reconnect_ivl = -1
            events = socket.get_monitor_socket()
            self._socket = socket
            reading = asyncio.create_task(self._read(socket, take))
            watching = asyncio.create_task(self._watch(events))
            try:
                socket.connect(self._address)
                self.send(self._register)
                while True:
                    done, _ = await asyncio.wait(
                        [reading, watching],
                        timeout=self._timeout,
                        return_when=asyncio.FIRST_COMPLETED,
                    )
                    if done or not self._is_answered:
                        return any([task.result() for task in done])  # noqa: C419
            except zmq.ZMQError as error:
                raise StartError(f"cannot use --connect: {error}") from error
            finally:
                self._socket = None
                reading.cancel()
                watching.cancel()
                socket.disable_monitor()
                events.close(linger=0)

    async def _read(self, socket: zmq.asyncio.Socket, take: Callable[[ToNode], None]) -> bool:
        for count in itertools.count():
            message = self._decode(await socket.recv())
            if isinstance(message, Refused):
                raise StartError(f"the front refused this worker: {message.reason}")
            if isinstance(message, Dropped):
                break
            self._is_answered = True
            take(message)
            if count % MESSAGES_PER_TURN == 0:
                await asyncio.sleep(0)
        return False

    async def _watch(self, events: zmq.asyncio.Socket) -> bool:
        has_shaken_hands = False
        while True:
            match parse_monitor_message(await events.recv_multipart())["event"]:
                case zmq.EVENT_HANDSHAKE_SUCCEEDED:
                    has_shaken_hands = True
                case zmq.EVENT_HANDSHAKE_FAILED_AUTH:
                    raise StartError(_WRONG_KEY)
                case zmq.EVENT_DISCONNECTED:
                    return not has_shaken_hands
                case zmq.EVENT_CLOSED:
                    return False

    async def _speaks_zeromq(self) -> bool:
        """A proxy with no front behind it hangs up too, but without ZeroMQ's first byte."""
        parts = urlsplit(self._address)
        with contextlib.suppress(OSError):
            async with asyncio.timeout(1):
                reader, writer = await asyncio.open_connection(parts.hostname, parts.port)
                with contextlib.closing(writer):
                    return await reader.read(1) == b"\xff"
        return False
