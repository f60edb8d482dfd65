"""GET /live, /health and /version."""

from dataclasses import replace
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from gateway import VERSION
from gateway.api.core.context import RequestContext
from gateway.api.core.errors import error_body, error_response
from gateway.api.core.route import Access, Model, route
from gateway.scheduler.replica import ReplicaState
from shared.errors import ErrorCode, RequestError


@route("GET", "/live", Access.PUBLIC)
async def live(context: RequestContext, request: Request) -> JSONResponse:
    """Tell that the front is up."""
    return JSONResponse({"status": "ok"})


@route("GET", "/health", Access.PUBLIC, query=(Model,))
async def health(context: RequestContext, request: Request) -> Response:
    """Tell whether an engine can serve."""
    # One model's trouble must not take the others out of a load balancer.
    served_models = context.app.models
    if name := request.query_params.get("model"):
        served_models = [served for served in served_models if name in served.config.names]
    if not served_models:  # the route is public, so this does not list the models
        raise RequestError(ErrorCode.MODEL_NOT_FOUND, "There is no such model.", "model")
    handles = [handle for served in served_models for handle in served.replicas.handles]
    replicas = [{"state": s.state, "restarts": s.status.restarts} for s in handles]
    details: dict[str, Any] = {"replicas": replicas}
    if len(served_models) > 1 and (key := request.scope["identify"](request.scope)):
        details["models"] = [
            {"name": served.name, "state": served.replicas.state}
            for served in replace(context, key=key).visible_models
        ]
    troubles = list(filter(None, [served.dispatcher.trouble for served in served_models]))
    if len(troubles) == len(served_models):
        return error_response(troubles[0], error_body(troubles[0], **details))
    is_degraded = troubles or any(handle.state is ReplicaState.STALE for handle in handles)
    return JSONResponse({"status": "degraded" if is_degraded else "ok", **details})


@route("GET", "/version", Access.PUBLIC)
async def version(context: RequestContext, request: Request) -> JSONResponse:
    """Give the version."""
    return JSONResponse({"version": VERSION})
