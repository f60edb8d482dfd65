"""Keeps other sites' pages from driving a server that has no keys."""

from collections.abc import Awaitable

from starlette.types import ASGIApp, Receive, Scope, Send

from gateway.api.gate import PUBLIC_PATHS
from gateway.api.refusal import refusal
from shared.errors import ErrorCode, Failure

_REFUSED = Failure(
    ErrorCode.FORBIDDEN,
    "This request comes from another site's page (Sec-Fetch-Site), and the server has no keys. "
    "See its --allowed-origins flag.",
)


class CrossSiteGuard:
    """An image or a link sends no `Origin`, but browsers mark those too."""

    def __init__(self, app: ASGIApp, allowed_origins: list[str]) -> None:
        self._app = app
        self._allowed_origins = {origin.encode() for origin in allowed_origins}

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        app, headers = self._app, scope["headers"]
        if (b"sec-fetch-site", b"cross-site") in headers and scope["path"] not in PUBLIC_PATHS:
            origin = dict(headers).get(b"origin")
            if not (origin and self._allowed_origins & {origin, b"*"}):
                app = refusal(scope, _REFUSED)
        return app(scope, receive, send)
