"""POST /admin/restart."""

import asyncio

from starlette.requests import Request
from starlette.responses import JSONResponse

from gateway.api.core.context import RequestContext
from gateway.api.core.route import Access, Model, route
from shared.errors import ErrorCode, RequestError


@route("POST", "/admin/restart", Access.ADMIN, query=(Model,))
async def restart(context: RequestContext, request: Request) -> JSONResponse:
    """Replace the workers."""
    name = request.query_params.get("model")
    served_models = [context.resolve(name)[0]] if name else context.visible_models
    pools = [served.pool for served in served_models if served.pool.can_restart]
    if not pools:
        served_models[0].dispatcher.require_engine()
    troubles = await asyncio.gather(*(asyncio.shield(pool.restart()) for pool in pools))
    if trouble := "; ".join(filter(None, troubles)):
        raise RequestError(ErrorCode.RESTART_FAILED, f"The restart stopped, as {trouble}")
    return JSONResponse({"status": "ok"})
