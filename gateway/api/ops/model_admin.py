"""/admin/models. To add or remove a model is a reload, with the config as it was last loaded."""

from typing import Any

import msgspec
from msgspec import Struct
from starlette.requests import Request
from starlette.responses import Response

from gateway.api.core.admin_log import log_admin_action
from gateway.api.core.body import document, json_response, read_fields, read_object
from gateway.api.core.context import RequestContext
from gateway.api.core.route import Access, route
from gateway.config.added import ModelEdit, first_name
from gateway.models.served_model import ServedModel
from gateway.supervisor.messages import Reload, SetLoaded
from shared.errors import ErrorCode, RequestError, StartError, invalid


class NewModel(Struct):
    """It also takes any other setting of a model in the config file."""

    model: str
    served_model_name: str | list[str] | None = None


@route("GET", "/admin/models", Access.ADMIN)
async def list_models(context: RequestContext, request: Request) -> Response:
    """List the models, with their states and adapters."""
    listed = list(map(_described, context.app.models))
    listed += [
        {"object": "model", "name": name, "source": "added", "state": "loading", "progress": text}
        for name, text in context.app.supervisor.incoming.items()
    ]
    return json_response({"object": "list", "data": listed})


@route("POST", "/admin/models", Access.ADMIN, body=(NewModel,))
async def add_model(context: RequestContext, request: Request) -> Response:
    """Add a model, and wait until it has loaded."""
    document("body", entry := await read_fields(request))
    try:
        name = first_name(entry)
    except StartError as error:
        raise invalid(None, f"The model cannot be added: {error}.") from None
    if any(name in (*served.config.names, *served.adapters) for served in context.app.models):
        message = f"The name {name[:200]!r} is taken. Give the model another `served_model_name`."
        raise RequestError(ErrorCode.CONFLICT, message)
    if trouble := await _edit(context, ModelEdit(add=entry)):
        raise invalid(None, f"The model cannot be added: {trouble}")
    log_admin_action(request, "add model", name, sorted(entry))  # a value may be a secret
    return json_response({"object": "model", "name": name, "source": "added"})


@route("DELETE", "/admin/models/{name:path}", Access.ADMIN)
async def remove_model(context: RequestContext, request: Request) -> Response:
    """Remove a model that was added. Its open requests finish."""
    served = await _named(context, request)
    if not served.config.is_added:
        message = f"{served.name!r} comes from the server's config, and can be removed only there."
        raise RequestError(ErrorCode.CONFLICT, message)
    if trouble := await _edit(context, ModelEdit(remove=served.name)):
        raise RequestError(ErrorCode.CONFLICT, f"The model cannot be removed: {trouble}")
    log_admin_action(request, "remove model", served.name)
    return json_response({"object": "model", "name": served.name, "deleted": True})


@route("POST", "/admin/models/{name:path}/load", Access.ADMIN)
async def load_model(context: RequestContext, request: Request) -> Response:
    """Load a model now, as a request for it would."""
    return await _set_loaded(context, request, is_loaded=True)


@route("POST", "/admin/models/{name:path}/unload", Access.ADMIN)
async def unload_model(context: RequestContext, request: Request) -> Response:
    """Have a model give up its memory until it next has work."""
    return await _set_loaded(context, request, is_loaded=False)


async def _set_loaded(context: RequestContext, request: Request, is_loaded: bool) -> Response:
    served = await _named(context, request)
    if context.app.config.is_pinned(served.config):
        message = f"{served.name!r} stays loaded: it has --enable-rl, or workers on other machines."
        raise RequestError(ErrorCode.CONFLICT, message)
    log_admin_action(request, "load model" if is_loaded else "unload model", served.name)
    if trouble := (await context.app.supervisor.ask(SetLoaded(served.name, is_loaded))).trouble:
        raise RequestError(ErrorCode.ENGINE_LOST, trouble)
    state = "loaded" if is_loaded else "unloaded"
    return json_response({"object": "model", "name": served.name, "state": state})


async def _named(context: RequestContext, request: Request) -> ServedModel:
    await read_object(request)
    name, models = request.path_params["name"], context.app.models
    if served := next((served for served in models if name in served.config.names), None):
        return served
    if any(name in served.adapters for served in models):
        raise invalid(None, f"{name!r} is an adapter. To remove it, POST /v1/unload_lora_adapter.")
    names = ", ".join(repr(served.name) for served in models)
    message = f"The model {name[:200]!r} does not exist. This server has {names}."
    raise RequestError(ErrorCode.MODEL_NOT_FOUND, message)


async def _edit(context: RequestContext, edit: ModelEdit) -> str | None:
    return (await context.app.supervisor.ask(Reload(edit=msgspec.json.encode(edit)))).trouble


def _described(served: ServedModel) -> dict[str, Any]:
    progress = (handle.status.progress for handle in served.replicas.handles)
    return {
        "object": "model",
        "name": served.name,
        "model": served.settings.model,
        "source": "added" if served.config.is_added else "config",
        "state": served.replicas.state,
        "progress": next(filter(None, progress), ""),
        "failure": served.replicas.failure,
        "idle_timeout": served.config.replicas.idle_timeout,
        "adapters": list(served.adapters),
    }
