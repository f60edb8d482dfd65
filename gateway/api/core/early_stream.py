"""Keeps a stream's connection open while its model loads, which can outlast a proxy's timeout."""

import asyncio

from starlette.types import Message, Send

from gateway.api.core.connection import COMMENT, EVENT_STREAM, stream_start
from gateway.api.core.errors import ErrorFormat


class EarlyStream:
    """If the reply is late, it sends the headers and comments. A refusal then becomes an event.

    Use its `send` for the reply, and `stop` it at the end.
    """

    def __init__(self, send: Send, seconds: float, errors: ErrorFormat) -> None:
        self._send = send
        self._errors = errors
        self._has_begun = False
        self._refusal: bytearray | None = None
        self._task = asyncio.create_task(self._fill(seconds))

    async def send(self, message: Message) -> None:
        self.stop()
        if not self._has_begun:
            await self._send(message)
        elif message["type"] == "http.response.start":
            self._refusal = None if message["status"] == 200 else bytearray()
        elif self._refusal is None:
            await self._send(message)
        else:
            self._refusal += message.get("body", b"")
            if not message.get("more_body"):
                await self._send({**message, "body": self._errors.event(bytes(self._refusal))})

    def stop(self) -> None:
        self._task.cancel()

    async def _fill(self, seconds: float) -> None:
        await asyncio.sleep(seconds)
        self._has_begun = True
        await self._send(stream_start(EVENT_STREAM))
        while True:
            await self._send({"type": "http.response.body", "body": COMMENT, "more_body": True})
            await asyncio.sleep(seconds)
