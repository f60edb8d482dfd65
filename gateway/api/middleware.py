"""What a request passes through before its route. A layer that is off costs nothing."""

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from gateway.api.access_log import AccessLog
from gateway.api.cross_site import CrossSiteGuard
from gateway.api.gate import RATE_LIMIT_HEADERS, Gate
from gateway.api.keyring import Keyring
from gateway.api.local_guard import LocalGuard
from gateway.api.proxies import Forwarded, RootPath
from gateway.api.request_id import RequestId
from gateway.api.unread_body import DiscardUnreadBody
from gateway.settings import ServeSettings
from shared.errors import StartError


def wrap(
    app: ASGIApp, paths: list[str], keyring: Keyring, settings: ServeSettings, is_loopback: bool
) -> ASGIApp:
    """From the inside out."""
    cors = settings.cors
    app = Gate(app, keyring, settings.admin_networks)
    if cors.origins:
        app = CORSMiddleware(
            app,
            allow_origins=cors.origins,
            allow_methods=cors.methods,
            allow_headers=cors.headers,
            allow_credentials=cors.credentials,
            expose_headers=["x-request-id", "retry-after", *RATE_LIMIT_HEADERS],
        )
    if keyring.is_empty:
        app = CrossSiteGuard(app, cors.origins)
    if is_loopback and keyring.is_empty:
        app = LocalGuard(app, settings.host, cors.origins)
    if settings.root_path:
        app = RootPath(app, settings.root_path, paths)
    if settings.proxies:
        app = Forwarded(app, settings.proxies)
    if settings.traces_endpoint:
        app = _traced(app, settings.traces_endpoint)
    if settings.has_access_log:
        app = AccessLog(app, settings.quiet_paths)
    return DiscardUnreadBody(RequestId(app))


def _traced(app: ASGIApp, endpoint: str) -> ASGIApp:
    try:
        from gateway.tracing.requests import Tracing
    except ImportError as error:
        raise StartError(f"--otlp-traces-endpoint needs the `otel` extra: {error}") from error
    return Tracing(app, endpoint)
