"""Sends comments on a silent stream, so that proxies and clients do not time it out."""

import asyncio
import time
from collections.abc import Awaitable

from starlette.types import Message, Send

COMMENT = b": keep-alive\n\n"
# After an event with an id, OpenAI's client takes a blank line for an event with no data.
COMMENT_BETWEEN_IDS = b": keep-alive\n"


class KeepAlive:
    """Use its `send` for a stream, and `stop` it at the end."""

    def __init__(self, send: Send, seconds: float, comment: bytes = COMMENT) -> None:
        self._send = send
        self._seconds = seconds
        self._comment = comment
        self._sent_at = 0.0
        self._task: asyncio.Task[None] | None = None

    def send(self, message: Message) -> Awaitable[None]:
        self._sent_at = time.monotonic()
        if message["type"] == "http.response.start" and self._seconds:
            self._task = asyncio.create_task(self._fill_silences())
        elif not message.get("more_body"):
            self.stop()
        return self._send(message)

    def stop(self) -> None:
        if self._task:
            self._task.cancel()

    async def _fill_silences(self) -> None:
        while True:
            if (left := self._sent_at + self._seconds - time.monotonic()) > 0:
                await asyncio.sleep(left)
            else:
                comment = {"type": "http.response.body", "body": self._comment, "more_body": True}
                await self.send(comment)
