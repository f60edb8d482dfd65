"""Keeps web pages from driving a server that has no keys."""

import functools
import ipaddress
from collections.abc import Awaitable
from functools import partial
from urllib.parse import urlsplit

from starlette.types import ASGIApp, Receive, Scope, Send

from gateway.api.core.route import Access, refusal
from gateway.keys.keyring import Keyring
from shared.errors import ErrorCode, Failure

_CROSS_SITE = Failure(
    ErrorCode.FORBIDDEN,
    "This request comes from another site's page (Sec-Fetch-Site), and the server has no keys. "
    "See its --allowed-origins flag.",
)


class BrowserGuard:
    def __init__(
        self, app: ASGIApp, keyring: Keyring, allowed_origins: list[str], loopback_name: str | None
    ) -> None:
        """`loopback_name` is the server's --host, if it listens on loopback."""
        self._app = app
        self._keyring = keyring
        self._allowed_origins = {origin.encode() for origin in allowed_origins}
        self._is_loopback = loopback_name is not None
        self._is_local = functools.lru_cache(64)(partial(_is_local, (loopback_name or "").lower()))

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        failure = self._keyring.is_open and self._objection(scope["headers"], scope["route"].access)
        return (refusal(scope, failure) if failure else self._app)(scope, receive, send)

    def _objection(self, headers: list[tuple[bytes, bytes]], access: Access) -> Failure | None:
        # A foreign `Origin` is a cross-site request, and a foreign `Host` is DNS rebinding.
        for name, value in headers if self._is_loopback else ():
            is_checked = name == b"host" or (name == b"origin" and not self._allows(value))
            if is_checked and not self._is_local(value):
                message = (
                    f"The {name.decode().title()} header names another machine, and this server "
                    "is for local clients only. See its --host and --allowed-origins flags."
                )
                return Failure(ErrorCode.FORBIDDEN, message)
        # An image or a link sends no `Origin`, but browsers mark those too.
        is_foreign = (b"sec-fetch-site", b"cross-site") in headers and access is not Access.PUBLIC
        return (
            _CROSS_SITE if is_foreign and not self._allows(dict(headers).get(b"origin")) else None
        )

    def _allows(self, origin: bytes | None) -> bool:
        return bool(origin and self._allowed_origins & {origin, b"*"})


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
