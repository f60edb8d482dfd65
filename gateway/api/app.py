"""The route table."""

from collections.abc import Awaitable, Callable
from functools import partial

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from gateway.api import admin, probes, tokenizer
from gateway.api.errors import INTERNAL_FAULT, error_response
from gateway.api.idempotency.routes import retriable
from gateway.api.idempotency.store import KeyStore
from gateway.api.local_guard import LocalGuard
from gateway.api.openai import chat, completions, models
from gateway.api.service import Service
from gateway.api.unread_body import DiscardUnreadBody
from gateway.settings import CorsSettings
from shared.errors import ErrorCode, Failure, RequestError

_Route = tuple[str, str, Callable[..., Awaitable[Response]]]

# These take an `Idempotency-Key`.
GENERATING_ROUTES = [
    ("/v1/chat/completions", chat.create_chat_completion),
    ("/v1/completions", completions.create_completion),
]
ROUTES: list[_Route] = [
    ("GET", "/v1/models", models.list_models),
    ("GET", "/v1/models/{name:path}", models.retrieve_model),
    ("POST", "/tokenize", tokenizer.tokenize),
    ("POST", "/detokenize", tokenizer.detokenize),
    ("GET", "/tokenizer_info", tokenizer.tokenizer_info),
    ("POST", "/admin/restart", admin.restart),
    ("GET", "/live", probes.live),
    ("GET", "/health", probes.health),
    ("GET", "/version", probes.version),
]


def create_app(service: Service, cors: CorsSettings, loopback_name: str | None) -> ASGIApp:
    """`loopback_name` is the host that the server listens on, if that is a loopback address."""
    keys = KeyStore(service.settings.max_idempotency_bytes, service.settings.idempotency_timeout)
    routes: list[_Route] = [
        ("POST", path, partial(retriable, keys, endpoint)) for path, endpoint in GENERATING_ROUTES
    ]
    app = Starlette(
        routes=[
            Route(path, partial(endpoint, service), methods=[method])
            for method, path, endpoint in [*routes, *ROUTES]
        ],
        exception_handlers={RequestError: _on_error, HTTPException: _on_error, 500: _on_error},
    )
    app.router.redirect_slashes = False
    outer: ASGIApp = app
    if cors.origins:
        outer = CORSMiddleware(
            outer,
            allow_origins=cors.origins,
            allow_methods=cors.methods,
            allow_headers=cors.headers,
            allow_credentials=cors.credentials,
        )
    if loopback_name:
        outer = LocalGuard(outer, loopback_name, cors.origins)
    return DiscardUnreadBody(outer)


async def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestError):
        return error_response(error.failure)
    if not isinstance(error, HTTPException):
        return error_response(INTERNAL_FAULT)
    code = ErrorCode.METHOD_NOT_ALLOWED if error.status_code == 405 else ErrorCode.ROUTE_NOT_FOUND
    route = f"{request.method} {request.scope['path'][:200]}"
    response = error_response(Failure(code, f"This server has no route {route}."))
    response.headers.update(error.headers or {})
    return response
