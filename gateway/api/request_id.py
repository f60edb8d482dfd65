"""Gives each request an id, and each reply an `X-Request-Id`. Notes the status for the logs."""

import re
import secrets
from collections.abc import Awaitable

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from shared.logs import current_request

# A client's id goes into logs and replies, so any other is replaced.
_PLAIN = re.compile(rb"[\w.:/+=@|-]{1,128}")


class RequestId:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        given = next((value for name, value in scope["headers"] if name == b"x-request-id"), b"")
        scope["request_id"] = given.decode() if _PLAIN.fullmatch(given) else secrets.token_hex(16)
        current_request.set(scope["request_id"])

        def send_with_id(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                scope["status"] = message["status"]
                header = (b"x-request-id", scope["request_id"].encode())
                message = {**message, "headers": [*message["headers"], header]}
            return send(message)

        return self._app(scope, receive, send_with_id)
