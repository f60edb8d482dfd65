"""Keeps web pages from driving a server that listens on loopback."""

import functools
import ipaddress
from collections.abc import Awaitable
from urllib.parse import urlsplit

from starlette.types import ASGIApp, Receive, Scope, Send

from gateway.api.refusal import refusal
from shared.errors import ErrorCode, Failure


class LocalGuard:
    """A foreign `Origin` is a cross-site request, and a foreign `Host` is DNS rebinding."""

    def __init__(self, app: ASGIApp, own_name: str, allowed_origins: list[str]) -> None:
        self._app = app
        self._allowed_origins = {origin.encode() for origin in allowed_origins}
        self._is_local = functools.lru_cache(64)(functools.partial(_is_local, own_name.lower()))

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        app = self._app
        for name, value in scope.get("headers", ()):
            if name == b"origin" and self._allowed_origins & {value, b"*"}:
                continue
            if name in (b"host", b"origin") and not self._is_local(value):
                message = (
                    f"The {name.decode().title()} header names another machine, and this server "
                    "is for local clients only. See its --host and --allowed-origins flags."
                )
                app = refusal(scope, Failure(ErrorCode.FORBIDDEN, message))
        return app(scope, receive, send)


def _is_local(own_name: str, header: bytes) -> bool:
    text = header.decode("latin-1")
    try:
        name = urlsplit(text if "://" in text else f"//{text}").hostname or ""
        return (
            name in ("localhost", own_name)
            or name.endswith(".localhost")
            or name == "0.0.0.0"  # where TRL's client looks by default; it cannot be rebound
            or ipaddress.ip_address(name).is_loopback
        )
    except ValueError:
        return False
