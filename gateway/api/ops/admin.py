"""POST /admin/reload and /admin/restart."""

from starlette.requests import Request
from starlette.responses import JSONResponse

from gateway.api.core.admin_log import log_admin_action
from gateway.api.core.context import RequestContext
from gateway.api.core.route import Access, Model, route
from gateway.supervisor.messages import Reload
from shared.errors import ErrorCode, RequestError


@route("POST", "/admin/reload", Access.ADMIN)
async def reload(context: RequestContext, request: Request) -> JSONResponse:
    """Take the config file and the code that are now on disk."""
    log_admin_action(request, "reload")
    outcome = await context.app.supervisor.ask(Reload(restarts=[]))
    if outcome.trouble:
        raise RequestError(ErrorCode.RELOAD_FAILED, f"The reload failed: {outcome.trouble}")
    return JSONResponse({"status": "ok", **outcome.changes})


@route("POST", "/admin/restart", Access.ADMIN, query=(Model,))
async def restart(context: RequestContext, request: Request) -> JSONResponse:
    """Reload, and then replace the workers."""
    name = request.query_params.get("model")
    served_models = [context.resolve(name)[0]] if name else context.visible_models
    served_models = served_models or [context.resolve(None)[0]]  # it says why there is none
    if not any(served.is_settled or served.replicas.is_awaited for served in served_models):
        served_models[0].dispatcher.require_engine()
    log_admin_action(request, "restart", served_models[0].name if name else None)
    outcome = await context.app.supervisor.ask(Reload(restarts=[s.name for s in served_models]))
    if outcome.trouble:
        raise RequestError(ErrorCode.RESTART_FAILED, f"The restart stopped, as {outcome.trouble}")
    return JSONResponse({"status": "ok", **outcome.changes})
