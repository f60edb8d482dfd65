"""Gives each request an id, which its reply has as `X-Request-Id`, and logs the request."""

import logging
import re
import secrets
import time
from collections.abc import Awaitable
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from shared.logs import about, current_request

# A client's id goes into logs and replies, so any other is replaced.
_PLAIN = re.compile(rb"[\w.:/+=@|-]{1,128}")
MAX_PATH_LENGTH = 200
_KEYS = "/admin/keys/"
log = logging.getLogger("headrace.access")


class RequestId:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":  # the app has nothing to start or stop
            return
        given = next((value for name, value in scope["headers"] if name == b"x-request-id"), b"")
        scope["request_id"] = given.decode() if _PLAIN.fullmatch(given) else secrets.token_hex(16)
        current_request.set(scope["request_id"])

        def send_with_id(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                scope["status"] = message["status"]
                header = (b"x-request-id", scope["request_id"].encode())
                message = {**message, "headers": [*message["headers"], header]}
            return send(message)

        await self._app(scope, receive, send_with_id)


class AccessLog:
    """The query is left out, as it may hold a secret."""

    def __init__(self, app: ASGIApp, quiet_paths: frozenset[str]) -> None:
        self._app = app
        self._quiet_paths = quiet_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.monotonic()
        try:
            await self._app(scope, receive, send)
        finally:
            if scope["type"] == "http" and scope["path"] not in self._quiet_paths:
                _log(scope, time.monotonic() - started)


def _log(scope: Scope, seconds: float) -> None:
    path = scope["path"][:MAX_PATH_LENGTH]
    if _KEYS in path and scope.get("status") != 200:  # what is no key's name may be a secret
        path = f"{_KEYS}..."
    fields = {
        "client": scope["client"][0],
        "key": key.tenant.name if (key := scope.get("key")) else None,
        "method": quote(scope["method"][:MAX_PATH_LENGTH]),
        "path": quote(path),
        "status": scope.get("status"),
        "seconds": round(seconds, 4),
    }
    message = " ".join(["-" if value is None else str(value) for value in fields.values()]) + " s"
    if usage := scope.get("usage"):  # the request came as far as to have a model
        counted, model = usage.counted, usage.labels.model
        fields["model"] = model
        fields["input_tokens"] = counted.input_tokens
        fields["cached_tokens"] = counted.cached_tokens
        fields["output_tokens"] = counted.output_tokens
        message += (
            f" model={model} input_tokens={counted.input_tokens}"
            f" cached_tokens={counted.cached_tokens} output_tokens={counted.output_tokens}"
        )
    log.info("%s", message, extra=about(scope["request_id"], **fields))
