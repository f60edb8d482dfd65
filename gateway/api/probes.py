"""GET /live, /health and /version."""

from starlette.requests import Request
from starlette.responses import JSONResponse

from gateway.api.service import Service
from gateway.version import VERSION


async def live(service: Service, request: Request) -> JSONResponse:
    return JSONResponse({"status": "ok"})


async def health(service: Service, request: Request) -> JSONResponse:
    service.dispatcher.require_engine()
    return JSONResponse({"status": "ok"})


async def version(service: Service, request: Request) -> JSONResponse:
    return JSONResponse({"version": VERSION})
