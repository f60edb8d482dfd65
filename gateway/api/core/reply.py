"""Runs a generation for as long as its client stays, and sends what a dialect makes of it."""

import asyncio
from collections.abc import Callable
from typing import Protocol

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from gateway.api.core.connection import COMMENT, KeepAlive, OnDisconnect
from gateway.json_lines import escape_line_breaks
from gateway.requests.generation import Generation, TokenUsage
from gateway.scheduler.events import Delta
from shared.errors import ErrorCode, Failure, RequestError

# Encoding more logprobs than this would hold up the other streams, so a thread does it.
MANY_POSITIONS = 500
VECTOR_BYTES_PER_POSITION = 400


_CLIENT_LEFT = Failure(ErrorCode.CLIENT_LEFT, "The client left.")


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


class Reply(Response):
    """One body, when every job has finished."""

    content_type = b"application/json"

    def __init__(self, generation: Generation, encoder: Encoder) -> None:
        self._generation = generation
        self._encoder = encoder

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with OnDisconnect(receive, lambda: self._generation.cancel(_CLIENT_LEFT)):
            await self.send_to(send)

    async def send_to(self, send: Send) -> bool:
        """False if a stream ended with an error event. An earlier failure is raised."""
        body, _ = await self.whole()
        headers = [*self._own_headers(), (b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": body})
        return True

    @property
    def sequences(self) -> int:
        return self._generation.job_count

    async def whole(self) -> tuple[bytes, TokenUsage]:
        with self._generation:
            await self._generation.accepted()
            body = await _encode(self._encoder.whole, await self._generation.read_to_end())
            return body, self._encoder.usage()

    def _own_headers(self) -> list[tuple[bytes, bytes]]:
        return [(b"content-type", self.content_type)]


class Stream(Reply):
    content_type = b"application/octet-stream"
    _encoder: StreamEncoder

    def __init__(self, generation: Generation, encoder: StreamEncoder) -> None:
        super().__init__(generation, encoder)
        generation.stream()

    async def send_to(self, send: Send) -> bool:
        with self._generation:
            await self._generation.accepted()
            headers = [
                (b"content-type", self.content_type),
                (b"cache-control", b"no-cache"),
                (b"x-accel-buffering", b"no"),  # or nginx would hold tokens back
            ]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            generation, encoder = self._generation, self._encoder
            body = escape_line_breaks(encoder.opening())
            try:
                if generation.is_buffered:
                    deltas = await generation.read_to_end()
                    body += escape_line_breaks(await _encode(encoder.chunks, deltas))
                while not generation.done:
                    await send({"type": "http.response.body", "body": body, "more_body": True})
                    deltas = await generation.read()
                    body = escape_line_breaks(await _encode(encoder.chunks, deltas))
            except RequestError as error:
                body = escape_line_breaks(encoder.failure(error.failure))
                await send({"type": "http.response.body", "body": body})
                return False
            body += escape_line_breaks(encoder.closing())
            await send({"type": "http.response.body", "body": body})
            return True


class EventStream(Stream):
    content_type = b"text/event-stream; charset=utf-8"
    filler = COMMENT

    def __init__(
        self, generation: Generation, encoder: StreamEncoder, keep_alive_seconds: float
    ) -> None:
        super().__init__(generation, encoder)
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
