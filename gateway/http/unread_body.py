"""On HTTP/2, lets a reply reach a client that is still sending its request."""

import asyncio
from collections.abc import Awaitable

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gateway.http.disconnect import next_disconnect

LINGER_SECONDS = 2


class DiscardUnreadBody:
    """After an early reply, such as a 413, throws the rest of the body away for a short time.

    Closing at once would reset the connection before many clients have read the reply. And
    Hypercorn never closes a connection whose queue of body pieces is left full.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        if scope["type"] != "http":
            return self._app(scope, receive, send)
        body_is_read = False

        async def receive_and_note() -> Message:
            nonlocal body_is_read
            message = await receive()
            body_is_read = not message.get("more_body")
            return message

        async def discard() -> None:
            while not body_is_read:
                await receive_and_note()

        async def send_then_linger(message: Message) -> None:
            await send({**message, "more_body": True})
            discarding = asyncio.create_task(discard())
            try:
                await asyncio.wait([discarding], timeout=LINGER_SECONDS)
                await send({"type": "http.response.body"})
            finally:
                discarding.cancel()

        def send_reply(message: Message) -> Awaitable[None]:
            if body_is_read or message["type"] != "http.response.body" or message.get("more_body"):
                return send(message)
            return send_then_linger(message)

        def receive_next() -> Awaitable[Message]:
            return next_disconnect(scope) if body_is_read else receive_and_note()

        return self._app(scope, receive_next, send_reply)
