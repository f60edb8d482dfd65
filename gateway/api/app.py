"""The route table."""

from collections.abc import Awaitable, Callable
from functools import partial

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from gateway.api import admin, metrics, probes, status, token_level, tokenizer
from gateway.api.anthropic import messages
from gateway.api.batches import batches, files
from gateway.api.batches.owner import KeyOwner
from gateway.api.body_stream import Bodies, BodyStream
from gateway.api.caller import Caller
from gateway.api.generating import GENERATING_ROUTES
from gateway.api.idempotency.routes import retriable
from gateway.api.idempotency.store import AnswerStore
from gateway.api.keyring import Keyring
from gateway.api.middleware import wrap
from gateway.api.openai import models
from gateway.api.openapi.document import describe
from gateway.api.page import PAGE_FILES, page_file
from gateway.api.responses import routes as responses
from gateway.api.rl import rollouts, weights
from gateway.api.routing import Routing
from gateway.api.service import Service
from gateway.batches.desk import Desk
from gateway.quota import Quota
from gateway.settings import ServeSettings

_Endpoint = Callable[[Caller, Request], Awaitable[Response]]
_Route = tuple[str, str, _Endpoint]

ROUTES: list[_Route] = [
    ("GET", "/v1/models", models.list_models),
    ("GET", "/v1/models/{name:path}", models.retrieve_model),
    ("GET", "/v1/responses/{id}", responses.retrieve_response),
    ("DELETE", "/v1/responses/{id}", responses.delete_response),
    ("POST", "/v1/responses/{id}/cancel", responses.cancel_response),
    ("POST", "/v1/messages/count_tokens", messages.count_tokens),
    ("POST", "/tokenize", tokenizer.tokenize),
    ("POST", "/detokenize", tokenizer.detokenize),
    ("GET", "/tokenizer_info", tokenizer.tokenizer_info),
    ("GET", "/abort", token_level.abort),
    ("POST", "/abort", token_level.abort),
    ("POST", "/admin/restart", admin.restart),
    ("GET", "/metrics", metrics.metrics),
    ("GET", "/live", probes.live),
    ("GET", "/health", probes.health),
    ("GET", "/version", probes.version),
]
DESK_ROUTES = [
    ("POST", "/v1/files", files.upload_file),
    ("GET", "/v1/files", files.list_files),
    ("GET", "/v1/files/{id}", files.retrieve_file),
    ("DELETE", "/v1/files/{id}", files.delete_file),
    ("GET", "/v1/files/{id}/content", files.file_content),
    ("POST", "/v1/batches", batches.create_batch),
    ("GET", "/v1/batches", batches.list_batches),
    ("GET", "/v1/batches/{id}", batches.retrieve_batch),
    ("POST", "/v1/batches/{id}/cancel", batches.cancel_batch),
    ("GET", "/status", status.status),
]
RL_ROUTES = [
    ("GET", "/health/", weights.health),
    ("GET", "/get_world_size/", weights.world_size),
    ("POST", "/generate/", rollouts.generate),
    ("POST", "/init_communicator/", weights.init_communicator),
    ("POST", "/update_named_param/", weights.update_named_param),
    ("POST", "/reset_prefix_cache/", weights.reset_prefix_cache),
    ("POST", "/close_communicator/", weights.close_communicator),
]


def create_desk(services: list[Service], keyring: Keyring, settings: ServeSettings) -> Desk:
    callers = [Caller(services, keyring, key, "", keep_alive_seconds=0) for key in keyring.keys]
    return Desk(settings.batches, {c.key.owner: KeyOwner(c, GENERATING_ROUTES) for c in callers})


def create_app(
    services: list[Service],
    keyring: Keyring,
    desk: Desk,
    settings: ServeSettings,
    is_loopback: bool,
) -> ASGIApp:
    tenants = len(keyring.keys)
    answers = AnswerStore(
        Quota(settings.max_idempotency_bytes, tenants), settings.idempotency_timeout
    )
    bodies = Bodies(Quota(settings.max_request_bytes, tenants), settings.send_timeout)

    def call(endpoint: _Endpoint, request: Request) -> Awaitable[Response]:
        key, request_id = request.scope["key"], request.scope["request_id"]
        keep_alive, observer = settings.keep_alive_seconds, request.scope.get("observer")
        caller = Caller(services, keyring, key, request_id, keep_alive, answers, observer)
        request.scope["body"] = BodyStream(bodies, key.tenant)
        return endpoint(caller, request)

    routes: list[_Route] = [
        ("POST", path, partial(retriable, answers, endpoint))
        for path, endpoint in GENERATING_ROUTES.items()
    ]
    routes += [(method, path, partial(endpoint, desk)) for method, path, endpoint in DESK_ROUTES]
    if trained := next((service for service in services if service.weight_sync), None):
        routes += [(method, path, partial(handle, trained)) for method, path, handle in RL_ROUTES]
    routes += ROUTES
    if settings.has_page:
        routes += [("GET", path, partial(page_file, name)) for path, name in PAGE_FILES.items()]
    if settings.has_openapi:
        listed = [(method, path) for method, path, _ in routes if not path.startswith("/page/")]
        own = "GET", "/openapi.json"
        routes.append((*own, partial(describe, (*listed, own))))
    app = Routing(
        [Route(path, partial(call, endpoint), methods=[verb]) for verb, path, endpoint in routes],
        _hint_for_missing,
    )
    return wrap(app, [path for _, path, _ in routes], keyring, settings, is_loopback)


def _hint_for_missing(path: str) -> str:
    return " It comes with --enable-rl." if path in (route[1] for route in RL_ROUTES) else ""
