"""POST /admin/restart. `gate.py` decides who may call it."""

import asyncio

from starlette.requests import Request
from starlette.responses import JSONResponse

from gateway.api.caller import Caller
from shared.errors import ErrorCode, RequestError


async def restart(caller: Caller, request: Request) -> JSONResponse:
    name = request.query_params.get("model")
    services = [caller.resolve(name)[0]] if name else caller.visible_services
    pools = [service.pool for service in services if service.pool.can_restart]
    if not pools:
        services[0].dispatcher.require_engine()
    troubles = await asyncio.gather(*(asyncio.shield(pool.restart()) for pool in pools))
    if trouble := "; ".join(filter(None, troubles)):
        raise RequestError(ErrorCode.RESTART_FAILED, f"The restart stopped, as {trouble}")
    return JSONResponse({"status": "ok"})
