"""GET /v1/models and /v1/models/{id}."""

from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse

from gateway.api.core.context import RequestContext
from gateway.api.core.route import Access, route
from gateway.models.served_model import ServedModel


@route("GET", "/v1/models", Access.KEY)
async def list_models(context: RequestContext, request: Request) -> JSONResponse:
    """List the models."""
    cards = [_card(served, name) for name, served in context.models.items()]
    return JSONResponse({"object": "list", "data": cards})


@route("GET", "/v1/models/{name:path}", Access.KEY)
async def retrieve_model(context: RequestContext, request: Request) -> JSONResponse:
    """Get a model."""
    if not (name := request.path_params["name"]):  # a trailing slash
        return await list_models(context, request)
    return JSONResponse(_card(*context.resolve(name)))


def _card(served: ServedModel, name: str) -> dict[str, Any]:
    engine = served.dispatcher.capabilities
    return {
        "id": name,
        "object": "model",
        "created": served.created,
        "owned_by": "headrace",
        "parent": served.name if name in served.adapters else None,
        "max_model_len": engine.max_model_len if engine else None,
    }
