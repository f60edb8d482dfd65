"""Finds a request's route first, as that says who may call it and what its errors look like."""

from collections.abc import Awaitable
from functools import partial

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import compile_path
from starlette.types import ASGIApp, Receive, Scope, Send

from gateway.api.core.context import RequestContext
from gateway.api.core.errors import ErrorFormat
from gateway.api.core.route import Access, RouteSpec, refusal
from gateway.config.schema import ServerConfig
from shared.errors import ErrorCode, Failure


class FindRoute:
    """Leaves a `RouteSpec` in the scope. Where there is none, it is one that only refuses."""

    def __init__(self, app: ASGIApp, routes: list[RouteSpec], config: ServerConfig) -> None:
        self._app = app
        self._config = config
        self._patterns = [(compile_path(route.path)[0], route) for route in routes]
        self._exact = {
            (r.method, r.path): r for r in routes if r.is_enabled(config) and "{" not in r.path
        }

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        method, path = scope.get("method", ""), scope["path"]
        scope["route"] = self._exact.get((method, path)) or self._search(scope, method, path)
        return self._app(scope, receive, send)

    def _search(self, scope: Scope, method: str, path: str) -> RouteSpec:
        found = [(route, m) for pattern, route in self._patterns if (m := pattern.fullmatch(path))]
        allowed: set[str] = set()
        for route, match in found:
            methods = {"GET", "HEAD"} if route.method == "GET" else {route.method}
            if route.is_enabled(self._config):
                allowed |= methods
                if method in methods:
                    scope["path_params"] = match.groupdict()
                    return route
        # An unknown path needs a key, and has the errors of any route that it lies under.
        above = (r.errors for _, r in self._patterns if path.startswith(f"{r.path}/"))
        refuse = partial(_refuse, allowed, found[0][0].hint if found else "")
        if found:
            return RouteSpec(
                method, path, found[0][0].access, refuse, "", errors=found[0][0].errors
            )
        return RouteSpec(method, path, Access.KEY, refuse, "", errors=next(above, ErrorFormat()))


async def _refuse(allowed: set[str], hint: str, _: RequestContext, request: Request) -> Response:
    message = f"This server has no route {request.method} {request.scope['path'][:200]}."
    if not allowed:
        failure = Failure(ErrorCode.ROUTE_NOT_FOUND, f"{message} {hint}".strip())
        return refusal(request.scope, failure)
    response = refusal(request.scope, Failure(ErrorCode.METHOD_NOT_ALLOWED, message))
    response.headers["allow"] = ", ".join(sorted(allowed))
    return response
