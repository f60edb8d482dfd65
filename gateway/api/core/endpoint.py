"""The innermost ASGI app: it calls the route's handler, and answers whatever goes wrong in it.

Starlette's application would do the same in several layers, and each token passes through all.
"""

from collections.abc import Awaitable

from starlette.requests import Request
from starlette.types import Message, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from gateway import log
from gateway.api.core.body import FrontReplaced
from gateway.api.core.body_stream import Bodies, BodyStream
from gateway.api.core.context import AppState, RequestContext
from gateway.api.core.early_stream import EarlyStream
from gateway.api.core.recorded import call_or_replay
from gateway.api.core.route import JSON_OR_EVENTS, InferenceRoute, RouteSpec
from gateway.quota import Quota
from shared.errors import failure_of


class Endpoint:
    def __init__(self, app: AppState) -> None:
        self._app = app
        quota = Quota(app.config.memory.max_request_bytes, app.keyring.count)
        self._bodies = Bodies(quota, app.config.network.send_timeout)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await WebSocketClose()(scope, receive, send)
            return
        route: RouteSpec = scope["route"]
        key, request_id, has_begun = scope["key"], scope["request_id"], False
        context = RequestContext(
            self._app, key, request_id, route.task, scope.get("observer"), scope["headers"]
        )
        scope["context"] = context
        scope["body"] = body = BodyStream(self._bodies, key.tenant)
        early: EarlyStream | None = None

        def begin_stream_early() -> None:
            nonlocal early, send
            seconds = self._app.config.network.sse_keep_alive_interval
            if seconds and not early and route.gives == JSON_OR_EVENTS:
                send = (early := EarlyStream(send, seconds, route.errors)).send

        scope["begin_stream_early"] = begin_stream_early

        def send_and_note(message: Message) -> Awaitable[None]:
            nonlocal has_begun
            has_begun = True
            return send(message)

        try:
            if isinstance(route, InferenceRoute):
                response = await call_or_replay(route, context, Request(scope, receive))
            else:
                response = await route.handler(context, Request(scope, receive))
            await response(scope, receive, send_and_note)
        except FrontReplaced as replaced:
            replaced.send = early.send if early else None
            raise
        except Exception as error:
            if has_begun:
                raise
            if not body.is_whole:
                body.release()  # sending the refusal waits for the rest of the body
            await route.errors.response(failure_of(error, log), request_id)(scope, receive, send)
        finally:
            if early:
                early.stop()
            del scope["context"], scope["begin_stream_early"]
            scope["usage"] = context.usage
            if "body" in scope:  # or a job that outlives its connection has taken it
                body.release()
