"""The order of the middleware. A layer that is off costs nothing."""

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from gateway.api.core.context import AppState
from gateway.api.core.route import RouteSpec
from gateway.api.middleware.auth import RATE_LIMIT_HEADERS, AuthMiddleware
from gateway.api.middleware.browser_guard import BrowserGuard
from gateway.api.middleware.forwarding import Forwarding
from gateway.api.middleware.proxies import Forwarded, RootPath
from gateway.api.middleware.request_logs import AccessLog, RequestId
from gateway.api.middleware.routing import FindRoute
from shared.errors import StartError


def wrap(app: ASGIApp, routes: list[RouteSpec], state: AppState, is_loopback: bool) -> ASGIApp:
    """From the inside out."""
    config, keyring = state.config, state.keyring
    cors, network, telemetry = config.cors, config.network, config.telemetry
    app = AuthMiddleware(app, keyring, config.access.admin_networks)
    if cors.allowed_origins:
        app = CORSMiddleware(
            app,
            allow_origins=cors.allowed_origins,
            allow_methods=[method.upper() for method in cors.allowed_methods],
            allow_headers=cors.allowed_headers,
            allow_credentials=cors.allow_credentials,
            expose_headers=["x-request-id", "retry-after", *RATE_LIMIT_HEADERS],
        )
    if not config.keys:
        loopback_name = network.host if is_loopback else None
        app = BrowserGuard(app, keyring, cors.allowed_origins, loopback_name)
    app = FindRoute(app, routes, config)
    if network.root_path:
        app = RootPath(app, network.root_path, [route.path for route in state.routes])
    if network.forwarded_allow_ips:
        app = Forwarded(app, network.forwarded_allow_ips)
    if telemetry.otlp_traces_endpoint:
        app = _traced(app, telemetry.otlp_traces_endpoint)
    if not telemetry.disable_access_log and config.log.log_level in ("debug", "info"):
        app = AccessLog(app, frozenset(telemetry.disable_access_log_for_endpoints))
    return Forwarding(RequestId(app), state.supervisor)


def _traced(app: ASGIApp, endpoint: str) -> ASGIApp:
    try:
        from gateway.api.middleware.tracing import Tracing
    except ImportError as error:
        raise StartError(f"--otlp-traces-endpoint needs the `otel` extra: {error}") from error
    return Tracing(app, endpoint)
