"""GET /v1/models and /v1/models/{id}."""

from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse

from gateway.api.service import Service


async def list_models(service: Service, request: Request) -> JSONResponse:
    return JSONResponse({"object": "list", "data": [_card(service, n) for n in service.all_names]})


async def retrieve_model(service: Service, request: Request) -> JSONResponse:
    if not (name := request.path_params["name"]):  # a trailing slash
        return await list_models(service, request)
    return JSONResponse(_card(service, service.resolve(name)))


def _card(service: Service, name: str) -> dict[str, Any]:
    engine = service.dispatcher.capabilities
    return {
        "id": name,
        "object": "model",
        "created": service.created,
        "owned_by": "headrace",
        "parent": service.names[0] if name in service.settings.adapters else None,
        "max_model_len": engine.max_model_len if engine else None,
    }
