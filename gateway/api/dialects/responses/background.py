"""Replies to a request with `background: true`, whose job goes on without its client."""

import asyncio

from starlette.types import Message, Receive, Scope, Send

from gateway import log
from gateway.api.core.playback import Playback, record_reply
from gateway.api.core.reply import EventStream, Reply, Stream
from gateway.api.dialects.responses.encoder import ResponseEncoder
from gateway.api.dialects.responses.stored import StoredResponse
from gateway.requests.generation import Generation, TokenUsage
from shared.errors import Failure, RequestError, failure_of


class Receipt(Reply):
    """The response as it stands once its prompt is accepted."""

    def __init__(
        self, generation: Generation, encoder: ResponseEncoder, stored: StoredResponse
    ) -> None:
        super().__init__(generation, encoder)
        self._unseen = Stream(generation, encoder)  # so that a poll or a cancel finds the text
        self._stored = stored
        self._refusal: Failure | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.send_to(send)

    async def whole(self) -> tuple[bytes, TokenUsage]:
        stored = self._stored
        stored.task = asyncio.create_task(self._make())
        await stored.has_begun.wait()
        if self._refusal:
            raise RequestError.of(self._refusal)
        return stored.body, self._encoder.usage()

    async def _make(self) -> None:
        stored = self._stored
        try:
            await self._unseen.send_to(_discard)
        except Exception as error:
            failure = failure_of(error, log)
            if not stored.has_begun.is_set():  # after that, the stored response tells of it
                self._refusal = failure
        finally:
            stored.has_begun.set()
            stored.store.on_task_end(stored)


class RecordedStream(EventStream):
    """Its first client reads the recording, as any later one does."""

    _encoder: ResponseEncoder

    def __init__(
        self,
        generation: Generation,
        encoder: ResponseEncoder,
        keep_alive_seconds: float,
        stored: StoredResponse,
    ) -> None:
        super().__init__(generation, encoder, keep_alive_seconds)
        self._live = EventStream(generation, encoder, keep_alive_seconds)
        self._stored = stored

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._start()(scope, receive, send)

    async def send_to(self, send: Send) -> bool:
        await self._start().copy_to(send)
        return self._encoder.status != "failed"

    def _start(self) -> Playback:
        async def reply() -> Reply:
            return self._live

        stored = self._stored
        stored.task = asyncio.create_task(record_reply(stored.store, stored, reply()))
        return Playback(stored.store, stored, 0, self._keep_alive_seconds)


async def _discard(message: Message) -> None:
    """The stored response reads the encoder itself."""
