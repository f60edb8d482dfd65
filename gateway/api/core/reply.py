"""Runs a generation for as long as its client stays, and sends what a dialect makes of it."""

import asyncio
from collections.abc import Callable
from typing import NamedTuple, Protocol

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from gateway.api.core.connection import COMMENT, EVENT_STREAM, KeepAlive, OnDisconnect, stream_start
from gateway.json_lines import escape_line_breaks
from gateway.requests.generation import Generation, TokenUsage
from gateway.requests.records.cursor import Cursor
from gateway.scheduler.events import Delta
from gateway.storage.record_schema import Part
from gateway.telemetry.usage import RequestUsage
from shared.errors import ErrorCode, Failure, RequestError

# Encoding more logprobs than this would hold up the other streams, so a thread does it.
MANY_POSITIONS = 500
VECTOR_BYTES_PER_POSITION = 400


CLIENT_LEFT = Failure(ErrorCode.CLIENT_LEFT, "The client left.")


class Encoder(Protocol):
    """The half of a dialect that turns events into bytes."""

    def whole(self, deltas: list[Delta]) -> bytes: ...

    def usage(self) -> TokenUsage:
        """Of what has been encoded so far."""


class StreamEncoder(Encoder, Protocol):
    """Its bytes are sent as they are, so it writes any framing, such as `data:`, itself."""

    def opening(self) -> bytes:
        return b""

    def chunks(self, deltas: list[Delta]) -> bytes: ...

    def closing(self) -> bytes:
        return b""

    def failure(self, failure: Failure) -> bytes:
        """Ends the stream, in place of `closing`."""


class Storing(NamedTuple):
    """For a reply that is a stored response."""

    parts: Callable[[], dict[Part, bytes]]  # called once the request is accepted
    parent: str | None  # the record that it continues
    is_background: bool


class Reply(Response):
    """One body, when every job has finished."""

    content_type = b"application/json"
    storing: Storing | None = None

    def __init__(self, source: Generation | Cursor, encoder: Encoder) -> None:
        self.source = source  # a recorded request's reply gets a cursor in place of its generation
        self._encoder = encoder

    @property
    def generation(self) -> Generation:
        assert isinstance(self.source, Generation)
        return self.source

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with OnDisconnect(receive, lambda: self.source.cancel(CLIENT_LEFT)):
            await self.send_to(send)

    async def send_to(self, send: Send) -> None:
        """A failure before the headers is raised."""
        body, _ = await self.whole()
        headers = [*self._own_headers(), (b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    @property
    def sequences(self) -> int:
        return self.generation.job_count

    @property
    def usage(self) -> RequestUsage | None:
        return self.generation.queue_context.usage

    async def whole(self) -> tuple[bytes, TokenUsage]:
        with self.source:
            await self.source.accepted()
            body = await _encode(self._encoder.whole, await self.source.read_to_end())
            return body, self._encoder.usage()

    def _own_headers(self) -> list[tuple[bytes, bytes]]:
        return [(b"content-type", self.content_type)]


class Stream(Reply):
    content_type = b"application/octet-stream"
    _encoder: StreamEncoder

    def __init__(self, source: Generation | Cursor, encoder: StreamEncoder) -> None:
        super().__init__(source, encoder)
        source.stream()

    async def send_to(self, send: Send) -> None:
        with self.source:
            await self.source.accepted()
            await send(stream_start(self.content_type))
            generation, encoder = self.source, self._encoder
            body = escape_line_breaks(encoder.opening())
            try:
                if generation.is_buffered:
                    deltas = await generation.read_to_end()
                    body += escape_line_breaks(await _encode(encoder.chunks, deltas))
                while not generation.done:
                    await send({"type": "http.response.body", "body": body, "more_body": True})
                    generation.count_sent(deltas := await generation.read())
                    body = escape_line_breaks(await _encode(encoder.chunks, deltas))
            except RequestError as error:
                body = escape_line_breaks(encoder.failure(error.failure))
                await send({"type": "http.response.body", "body": body})
                return
            body += escape_line_breaks(encoder.closing())
            await send({"type": "http.response.body", "body": body})


class EventStream(Stream):
    content_type = EVENT_STREAM
    filler = COMMENT

    def __init__(
        self, source: Generation | Cursor, encoder: StreamEncoder, keep_alive_seconds: float
    ) -> None:
        super().__init__(source, encoder)
        self._keep_alive_seconds = keep_alive_seconds

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        keep_alive = KeepAlive(send, self._keep_alive_seconds, self.filler)
        try:
            await super().__call__(scope, receive, keep_alive.send)
        finally:
            keep_alive.stop()


async def _encode(encode: Callable[[list[Delta]], bytes], deltas: list[Delta]) -> bytes:
    positions = 0
    for delta in deltas:
        positions += len(delta.output.logprobs or ()) + len(delta.output.prompt_logprobs or ())
        if delta.output.vector:
            positions += len(delta.output.vector) // VECTOR_BYTES_PER_POSITION
    if positions > MANY_POSITIONS:
        return await asyncio.to_thread(encode, deltas)
    return encode(deltas)
