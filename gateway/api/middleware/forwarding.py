"""After a reload, passes each new request on an old connection to the front that now serves.

So the new keys and limits hold at once, and no connection is closed under a request. The two
fronts exchange the request's ASGI messages on a private socket.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gateway.api.core.body import FrontReplaced
from gateway.api.core.errors import error_body, error_response
from gateway.supervisor.client import SupervisorClient
from shared.errors import ErrorCode, Failure
from shared.frames import Frames

CONNECT_SECONDS = 60
RETRY_SECONDS = 0.02
DISCARDED_BYTES = 2**16

_OF_THE_REQUEST = (
    *("type", "http_version", "method", "scheme", "path", "raw_path", "query_string"),
    *("root_path", "headers", "client", "server"),
)
_TAKEN = {"type": "taken"}
_CLOSE = (b"connection", b"close")
_NO_FRONT = Failure(ErrorCode.FRONT_LOST, "The front has stopped. Send this again.", retry_after=1)

_Frames = Frames[dict[str, Any], Message]


class Forwarding:
    def __init__(self, app: ASGIApp, supervisor: SupervisorClient) -> None:
        self._app = app
        self._supervisor = supervisor

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._supervisor.is_released and scope["type"] == "http":
            await self._forward(scope, None, receive, send)
            return
        as_it_came = dict(scope)
        try:
            await self._app(scope, receive, send)
        except FrontReplaced as replaced:
            await self._forward(as_it_came, replaced.body, receive, replaced.send or send)

    async def _forward(
        self, scope: Scope, body: bytes | None, receive: Receive, send: Send
    ) -> None:
        has_begun = False
        if frames := await self._hand_over({name: scope[name] for name in _OF_THE_REQUEST}):
            if body is not None:
                frames.send({"type": "http.request", "body": body})
            passing = asyncio.create_task(_pass_on(receive, frames))
            try:
                while message := await frames.receive():
                    if not has_begun:
                        closing = [] if scope["http_version"] == "2" else [_CLOSE]
                        message["headers"] = [*map(tuple, message["headers"]), *closing]
                    elif not message.get("more_body"):
                        passing.cancel()
                    has_begun = True
                    await send(message)
            finally:
                passing.cancel()
                frames.close()
        if not has_begun:
            await error_response(_NO_FRONT, error_body(_NO_FRONT))(scope, receive, send)

    async def _hand_over(self, scope: Message) -> _Frames | None:
        """The successor may be only starting, or be replaced before it has taken the request."""
        for _ in range(round(CONNECT_SECONDS / RETRY_SECONDS)):
            with contextlib.suppress(OSError):
                if address := self._supervisor.successor:
                    frames: _Frames = Frames(*await asyncio.open_unix_connection(address))
                    frames.send(scope)
                    if await frames.receive() == _TAKEN:
                        return frames
                    frames.close()
            if self._supervisor.is_stopping:
                break
            await asyncio.sleep(RETRY_SECONDS)
        return None


async def _pass_on(receive: Receive, frames: _Frames) -> None:
    while (message := await receive())["type"] != "http.disconnect":
        frames.send(message)
        await frames.drain()
    frames.close()


def take_forwarded(
    app: ASGIApp,
) -> Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None]]:
    """For the private socket of the front that serves."""

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        frames: _Frames = Frames(reader, writer)
        reading = asyncio.Lock()

        async def receive() -> Message:
            async with reading:
                return await frames.receive() or {"type": "http.disconnect"}

        async def send(message: Message) -> None:
            frames.send(message)
            await frames.drain()

        with contextlib.closing(frames), contextlib.suppress(ConnectionError):
            if scope := await frames.receive():
                scope["headers"] = list(map(tuple, scope["headers"]))
                frames.send(_TAKEN)
                await app(scope, receive, send)
                # The other front closes first. If it met a closed socket while it still sent the
                # body, it would lose what it had not yet read of the reply.
                if not writer.is_closing():
                    writer.write_eof()
                async with reading:
                    while await reader.read(DISCARDED_BYTES):
                        pass

    return serve
