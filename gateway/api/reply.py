"""Runs a generation for as long as its client stays, and sends what a dialect makes of it."""

import asyncio
from typing import Protocol

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from gateway.queue.events import Delta, Finished
from gateway.queue.generation import Generation
from shared.errors import ErrorCode, Failure, RequestError

_CLIENT_LEFT = Failure(ErrorCode.CLIENT_LEFT, "The client left.")
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold tokens back
]


class Encoder(Protocol):
    """The half of a dialect that turns events into bytes."""

    def whole(self, events: list[Delta | Finished]) -> bytes: ...

    def opening(self) -> bytes: ...

    def chunks(self, events: list[Delta | Finished]) -> bytes: ...

    def closing(self) -> bytes: ...

    def failure(self, failure: Failure) -> bytes: ...


class Reply(Response):
    def __init__(self, generation: Generation, encoder: Encoder, *, streamed: bool) -> None:
        self._generation = generation
        self._encoder = encoder
        self._streamed = streamed

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._generation:
            watcher = asyncio.create_task(self._abandon_on_disconnect(receive))
            try:
                await self._generation.accepted()
                await (self._stream(send) if self._streamed else self._send_whole(send))
            finally:
                watcher.cancel()

    async def _abandon_on_disconnect(self, receive: Receive) -> None:
        # A send to a dead peer raises nothing. The body is read, so only this message can come.
        await receive()
        if not self._generation.done:
            self._generation.abandon(_CLIENT_LEFT)

    async def _send_whole(self, send: Send) -> None:
        events = []
        while not self._generation.done:
            events += await self._generation.read()
        body = self._encoder.whole(events)
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    async def _stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        generation, encoder = self._generation, self._encoder
        body = encoder.opening()
        try:
            while not generation.done:
                await send({"type": "http.response.body", "body": body, "more_body": True})
                body = encoder.chunks(await generation.read())
            body += encoder.closing()
        except RequestError as error:
            body = encoder.failure(error.failure)
        await send({"type": "http.response.body", "body": body})
