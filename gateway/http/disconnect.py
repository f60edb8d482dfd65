"""On HTTP/2, lets the app wait for `http.disconnect` without a task for each request.

Once the body has been read, `receive` gives a plain future in place of Hypercorn's coroutine.
"""

import asyncio
from collections.abc import Awaitable

from hypercorn.protocol.events import Event, StreamClosed
from hypercorn.protocol.http_stream import ASGIHTTPState, HTTPStream
from starlette.types import Message, Scope

_DISCONNECT = {"type": "http.disconnect"}


def next_disconnect(scope: Scope) -> asyncio.Future[Message]:
    future = scope["disconnect_future"] = asyncio.get_running_loop().create_future()
    if scope.get("is_disconnected"):
        future.set_result(_DISCONNECT)
    return future


class WatchedStream(HTTPStream):
    def handle(self, event: Event) -> Awaitable[None]:  # type: ignore[override]
        if isinstance(event, StreamClosed):
            self._note_disconnect()
        return super().handle(event)

    def _note_disconnect(self) -> None:
        scope: Scope = self.scope  # type: ignore[assignment]
        scope["is_disconnected"] = True
        future = scope.pop("disconnect_future", None)
        if future and not future.done() and self.state is not ASGIHTTPState.CLOSED:
            future.set_result(_DISCONNECT)
