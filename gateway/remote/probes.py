"""A worker's GET /live and /health, for whatever runs it."""

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from gateway.api.unread_body import DiscardUnreadBody
from gateway.remote.agent import Agent


def create_probes(agent: Agent) -> ASGIApp:
    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        status, state = 404, "route_not_found"
        if scope["path"] == "/live" or (scope["path"] == "/health" and agent.is_serving):
            status, state = 200, "ok"
        elif scope["path"] == "/health":
            status, state = 503, "not_serving"
        if scope["type"] == "http":
            await JSONResponse({"status": state}, status)(scope, receive, send)

    return DiscardUnreadBody(app)
