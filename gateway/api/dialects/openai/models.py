"""GET /v1/models and /v1/models/{id}. Anthropic's clients get their own fields too."""

from datetime import UTC, datetime
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse

from gateway.api.core.context import RequestContext
from gateway.api.core.route import Access, route
from gateway.models.served_model import ServedModel


@route("GET", "/v1/models", Access.KEY)
async def list_models(context: RequestContext, request: Request) -> JSONResponse:
    """List the models."""
    cards = [_card(request, served, name) for name, served in context.models.items()]
    listing: dict[str, Any] = {"object": "list", "data": cards}
    if _is_anthropics(request):
        ids = [card["id"] for card in cards] or [None]
        listing |= {"has_more": False, "first_id": ids[0], "last_id": ids[-1]}
    return JSONResponse(listing)


@route("GET", "/v1/models/{name:path}", Access.KEY)
async def retrieve_model(context: RequestContext, request: Request) -> JSONResponse:
    """Get a model."""
    if not (name := request.path_params["name"]):  # a trailing slash
        return await list_models(context, request)
    return JSONResponse(_card(request, *context.resolve(name)))


def _card(request: Request, served: ServedModel, name: str) -> dict[str, Any]:
    engine = served.dispatcher.capabilities
    card: dict[str, Any] = {
        "id": name,
        "object": "model",
        "created": served.created,
        "owned_by": "headrace",
        "parent": served.name if name in served.adapters else None,
        "max_model_len": engine.max_model_len if engine else None,
    }
    if _is_anthropics(request):
        created_at = f"{datetime.fromtimestamp(served.created, UTC):%Y-%m-%dT%H:%M:%SZ}"
        card |= {"type": "model", "display_name": name, "created_at": created_at}
        card |= {"lifecycle": "active"} | dict.fromkeys(
            ("max_input_tokens", "max_tokens"), card["max_model_len"]
        )
    return card


def _is_anthropics(request: Request) -> bool:
    return "anthropic-version" in request.headers
