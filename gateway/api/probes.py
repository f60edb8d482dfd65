"""GET /live, /health and /version."""

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from gateway.api.errors import error_response
from gateway.api.service import Service
from gateway.version import VERSION


async def live(service: Service, request: Request) -> JSONResponse:
    return JSONResponse({"status": "ok"})


async def health(service: Service, request: Request) -> Response:
    replicas = [{"state": s.state, "restarts": s.restarts} for s in service.pool.supervisors]
    if trouble := service.dispatcher.trouble:
        return error_response(trouble, replicas=replicas)
    return JSONResponse({"status": "ok", "replicas": replicas})


async def version(service: Service, request: Request) -> JSONResponse:
    return JSONResponse({"version": VERSION})
