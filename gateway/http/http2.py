"""Hypercorn's HTTP/2, patched so that no stream can harm its connection or fill the memory."""

import asyncio
import contextlib

import h2.events
from h2.errors import ErrorCodes
from h2.exceptions import ProtocolError
from hypercorn.asyncio.worker_context import EventWrapper
from hypercorn.events import Closed, Event, Updated
from hypercorn.protocol.events import Event as StreamEvent
from hypercorn.protocol.h2 import BUFFER_HIGH_WATER, BufferCompleteError, H2Protocol, StreamBuffer
from hyperframe.frame import GoAwayFrame

from gateway import log
from gateway.http.config import HttpConfig


class Http2(H2Protocol):
    config: HttpConfig

    async def handle(self, event: Event) -> None:
        await super().handle(event)
        if isinstance(event, Closed):
            for buffer in list(self.stream_buffers.values()):
                await buffer.close()

    def go_away(self) -> bytes:
        """The frame that sends new requests elsewhere. h2's own way also ends the open streams."""
        last = self.connection.highest_inbound_stream_id if self.idle else 2**31 - 1
        return GoAwayFrame(last_stream_id=last).serialize()

    async def stream_send(self, event: StreamEvent) -> None:
        try:
            await super().stream_send(event)
        except TimeoutError:
            limit = self.config.send_timeout
            log.info("Cutting off a client that has read nothing for %g s", limit)
            with contextlib.suppress(ProtocolError):
                self.connection.reset_stream(event.stream_id, ErrorCodes.CANCEL)
            await self._handle_events([h2.events.StreamReset(stream_id=event.stream_id)])

    async def _create_stream(self, request: h2.events.RequestReceived) -> None:
        await super()._create_stream(request)
        self.stream_buffers[request.stream_id] = _Buffer(self.config.send_timeout)

    async def _handle_events(self, events: list[h2.events.Event]) -> None:
        for event in events:
            if isinstance(event, h2.events.DataReceived) and event.stream_id not in self.streams:
                # The rest of a body whose reply has gone. Hypercorn would raise a `KeyError`.
                size = event.flow_controlled_length
                self.connection.acknowledge_received_data(size, event.stream_id)
                continue
            await super()._handle_events([event])
            if isinstance(event, h2.events.StreamReset):
                if buffer := self.stream_buffers.get(event.stream_id):
                    await buffer.close()
                await self.send(Updated(idle=self.idle))
        await self._flush()


class _Buffer(StreamBuffer):
    """Makes a sender wait for the client, and raises `TimeoutError` if that takes nothing.

    Hypercorn's own lets the sender go on whenever the client's window is shut.
    """

    def __init__(self, timeout: float) -> None:
        super().__init__(EventWrapper)
        self._timeout = timeout
        self._shrunk = asyncio.Event()

    async def push(self, data: bytes) -> None:
        if self._complete:
            raise BufferCompleteError
        self.buffer += data
        await self._shrink_to(BUFFER_HIGH_WATER)

    async def drain(self) -> None:
        await self._shrink_to(0)

    async def pop(self, max_length: int) -> bytes:
        if data := await super().pop(max_length):
            self._shrunk.set()
        return data

    async def close(self) -> None:
        await super().close()
        self._shrunk.set()

    async def _shrink_to(self, size: int) -> None:
        while len(self.buffer) > size:
            self._shrunk.clear()
            async with asyncio.timeout(self._timeout):
                await self._shrunk.wait()
