"""All that there is to say about a route is said once, in its `RouteSpec`."""

from collections.abc import Awaitable, Callable
from dataclasses import KW_ONLY, dataclass, field
from enum import Enum, auto
from functools import partial
from typing import Any, Literal, TypeVar

from msgspec import Struct
from starlette.responses import Response
from starlette.types import Scope

from gateway.api.core.context import RequestContext
from gateway.api.core.errors import ErrorFormat
from gateway.api.core.reply import Reply
from gateway.config.schema import ServerConfig
from shared.errors import Failure

JSON = "application/json"
FORM = "multipart/form-data"
BYTES = "application/octet-stream"
JSON_OR_EVENTS = (JSON, "text/event-stream")

H = TypeVar("H", bound=Callable[..., Any])
Structs = tuple[type[Struct], ...]


class Access(Enum):
    PUBLIC = auto()
    METRICS = auto()  # any key, on a server that has keys
    KEY = auto()  # likewise, but not one that is for metrics only
    ADMIN = auto()


class Model(Struct):
    model: str | None = None


@dataclass(frozen=True)
class RouteSpec:
    """Its handler takes the context and Starlette's `Request`."""

    method: str
    path: str
    access: Access
    handler: Callable[[RequestContext, Any], Awaitable[Response]]
    summary: str  # for /openapi.json, which leaves out a route that has none
    _: KW_ONLY
    body: Structs = ()  # the structs that the handler decodes
    other_body: Structs = ()  # which it takes in their place
    query: Structs = ()
    takes: str = JSON
    gives: tuple[str, ...] = (JSON,)
    errors: ErrorFormat = field(default_factory=ErrorFormat)
    task: Literal["completion", "embed", "classify", "score"] = "completion"  # that its model needs
    is_enabled: Callable[[ServerConfig], bool] = lambda config: True
    hint: str = ""  # for the 404 of a server on which it is not


@dataclass(frozen=True)
class InferenceRoute(RouteSpec):
    """Its handler takes the body's fields in place of the `Request`, and gives a `Reply`.

    So it needs no connection: it can be retried by `Idempotency-Key`, and be a row of a batch.
    """

    handler: Callable[[RequestContext, dict[str, Any]], Awaitable[Reply]]


ROUTES: list[RouteSpec] = []


def route(method: str, path: str, access: Access, **details: Any) -> Callable[[H], H]:
    """Declares a handler's route. The first line of the handler's docstring is its summary."""
    return partial(_declare, RouteSpec, method, path, access, details)


def inference_route(path: str, access: Access, **details: Any) -> Callable[[H], H]:
    """Declares a POST that runs the model which the body's `model` names."""
    details |= {name: (Model, *details[name]) for name in details.keys() & {"body", "other_body"}}
    return partial(_declare, InferenceRoute, "POST", path, access, details)


def _declare(
    kind: type[RouteSpec], method: str, path: str, access: Access, details: Any, handler: H
) -> H:
    if any((known.method, known.path) == (method, path) for known in ROUTES):
        raise ValueError(f"{method} {path} is declared twice")
    summary = (handler.__doc__ or "").partition("\n")[0].rstrip(".")
    ROUTES.append(kind(method, path, access, handler, **{"summary": summary} | details))
    return handler


def refusal(scope: Scope, failure: Failure) -> Response:
    """For a request that does not reach its handler."""
    route: RouteSpec = scope["route"]
    return route.errors.refusal(failure, scope["request_id"])
