"""GET /live, /health and /version."""

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from gateway.api.caller import Caller
from gateway.api.errors import error_response
from gateway.version import VERSION
from shared.errors import ErrorCode, RequestError


async def live(caller: Caller, request: Request) -> JSONResponse:
    return JSONResponse({"status": "ok"})


async def health(caller: Caller, request: Request) -> Response:
    """One model's trouble must not take the others out of a load balancer."""
    services = caller.services
    if name := request.query_params.get("model"):
        services = [service for service in services if name in service.settings.names]
    if not services:  # the route is public, so this does not list the models
        raise RequestError(ErrorCode.MODEL_NOT_FOUND, "There is no such model.", "model")
    seats = [seat for service in services for seat in service.pool.seats]
    replicas = [{"state": s.state, "restarts": s.restarts} for s in seats]
    troubles = list(filter(None, [service.dispatcher.trouble for service in services]))
    if len(troubles) == len(services):
        return error_response(troubles[0], replicas=replicas)
    is_degraded = troubles or any(seat.state == "stale" for seat in seats)
    return JSONResponse({"status": "degraded" if is_degraded else "ok", "replicas": replicas})


async def version(caller: Caller, request: Request) -> JSONResponse:
    return JSONResponse({"version": VERSION})
