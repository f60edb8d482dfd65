"""Finds a request's route, and answers whatever goes wrong in it.

Starlette's application would do the same in several layers, and each token passes through all.
"""

from collections.abc import Awaitable, Callable

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Match, Route
from starlette.types import Message, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from gateway.api import token_level
from gateway.api.refusal import refusal
from shared.errors import INTERNAL_FAULT, ErrorCode, Failure, RequestError


class Routing:
    def __init__(self, routes: list[Route], hint_for: Callable[[str], str]) -> None:
        self._routes = routes
        self._hint_for = hint_for

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await WebSocketClose()(scope, receive, send)
            return
        has_begun = False

        def send_and_note(message: Message) -> Awaitable[None]:
            nonlocal has_begun
            has_begun = True
            return send(message)

        try:
            response = await self._respond(scope, receive)
            await response(scope, receive, send_and_note)
        except Exception as error:
            is_refusal = isinstance(error, RequestError)
            if not has_begun:
                if (body := scope.get("body")) and not body.is_whole:
                    body.release()  # sending the refusal waits for the rest of the body
                failure = error.failure if isinstance(error, RequestError) else INTERNAL_FAULT
                has_codes = scope["path"] in token_level.PATHS
                response = token_level.refusal(failure) if has_codes else refusal(scope, failure)
                await response(scope, receive, send)
            if has_begun or not is_refusal:
                raise
        finally:
            if body := scope.get("body"):
                body.release()

    async def _respond(self, scope: Scope, receive: Receive) -> Response:
        methods: set[str] = set()
        for route in self._routes:
            match, found = route.matches(scope)
            if match is Match.FULL:
                scope.update(found, route_path=route.path)
                response: Response = await route.endpoint(Request(scope, receive))
                return response
            if match is Match.PARTIAL:
                methods |= route.methods or set()
        message = f"This server has no route {scope['method']} {scope['path'][:200]}."
        if not methods:
            hint = self._hint_for(scope["path"])
            return refusal(scope, Failure(ErrorCode.ROUTE_NOT_FOUND, message + hint))
        response = refusal(scope, Failure(ErrorCode.METHOD_NOT_ALLOWED, message))
        response.headers["allow"] = ", ".join(sorted(methods))
        return response
