"""Keeps a silent stream open with comments, and notices when its client has gone."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from starlette.types import Message, Receive, Send

EVENT_STREAM = b"text/event-stream; charset=utf-8"
COMMENT = b": keep-alive\n\n"
# After an event with an id, OpenAI's client takes a blank line for an event with no data.
COMMENT_BETWEEN_IDS = b": keep-alive\n"


def stream_start(content_type: bytes) -> Message:
    headers = [
        (b"content-type", content_type),
        (b"cache-control", b"no-cache"),
        (b"x-accel-buffering", b"no"),  # or nginx would hold tokens back
    ]
    return {"type": "http.response.start", "status": 200, "headers": headers}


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


class OnDisconnect:
    """Calls `react` if the client disconnects during the `with` block. A send would not tell."""

    def __init__(self, receive: Receive, react: Callable[[], object]) -> None:
        self._receive = receive
        self._react = react
        self._is_over = False

    def __enter__(self) -> None:
        self._message = asyncio.ensure_future(self._receive())
        self._message.add_done_callback(self._on_message)

    def __exit__(self, *_: object) -> None:
        self._is_over = True
        self._message.remove_done_callback(self._on_message)
        self._message.cancel()

    def _on_message(self, message: asyncio.Future[Message]) -> None:
        if self._is_over or message.cancelled():
            return
        if message.result()["type"] == "http.disconnect":
            self._react()
        else:  # the body of a GET, which nothing has read
            self.__enter__()
