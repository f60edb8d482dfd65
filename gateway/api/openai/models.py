"""GET /v1/models and /v1/models/{id}."""

from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse

from gateway.api.caller import Caller
from gateway.api.service import Service


async def list_models(caller: Caller, request: Request) -> JSONResponse:
    cards = [_card(service, name) for name, service in caller.models.items()]
    return JSONResponse({"object": "list", "data": cards})


async def retrieve_model(caller: Caller, request: Request) -> JSONResponse:
    if not (name := request.path_params["name"]):  # a trailing slash
        return await list_models(caller, request)
    return JSONResponse(_card(*caller.resolve(name)))


def _card(service: Service, name: str) -> dict[str, Any]:
    engine = service.dispatcher.capabilities
    return {
        "id": name,
        "object": "model",
        "created": service.created,
        "owned_by": "headrace",
        "parent": service.name if name in service.settings.adapters else None,
        "max_model_len": engine.max_model_len if engine else None,
    }
