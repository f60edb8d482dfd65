"""vLLM's POST /v1/load_lora_adapter and /v1/unload_lora_adapter."""

from collections.abc import Awaitable
from typing import Annotated, Literal

from msgspec import Meta, Struct
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from gateway.api.core.admin_log import log_admin_action
from gateway.api.core.body import FrontReplaced, convert_exactly, read_body
from gateway.api.core.context import RequestContext
from gateway.api.core.route import Access, route
from gateway.config import values
from gateway.config.schema import ServerConfig
from gateway.models.adapters import FrontReleasedError
from gateway.models.served_model import ServedModel
from shared.errors import invalid

_Name = Annotated[str, Meta(min_length=1, max_length=256)]


class LoadAdapter(Struct):
    lora_name: _Name
    lora_path: Annotated[str, Meta(min_length=1, max_length=4096)]
    load_inplace: bool = False
    base_model_name: str | None = None
    is_3d_lora_weight: Literal[False] = False


class UnloadAdapter(Struct):
    lora_name: _Name
    lora_int_id: int | None = None  # vLLM also goes by the name alone


def _is_enabled(config: ServerConfig) -> bool:
    return any(model.takes_adapters for model in config.models)


_DETAILS = {"is_enabled": _is_enabled, "hint": "It needs --enable-lora.", "gives": ("text/plain",)}


@route("POST", "/v1/load_lora_adapter", Access.ADMIN, body=(LoadAdapter,), **_DETAILS)
async def load_adapter(context: RequestContext, request: Request) -> Response:
    """Serve a LoRA adapter on every replica of its model."""
    raw, fields = await read_body(request)
    body = convert_exactly(fields, LoadAdapter)
    name, source = body.lora_name.strip(), values.model(body.lora_path.strip())
    if not (name and name.isprintable()) or "," in name:  # metrics list names with commas
        raise invalid("lora_name", "`lora_name` must be printable text with no comma.")
    served = _base(context, body.base_model_name, name)
    await _here_or_in_successor(
        raw, context.app.adapters.load(served, name, source, body.load_inplace)
    )
    log_admin_action(request, "load adapter", name, {"model": served.name, "lora_path": source})
    return PlainTextResponse(f"Success: LoRA adapter '{name}' added successfully.")


@route("POST", "/v1/unload_lora_adapter", Access.ADMIN, body=(UnloadAdapter,), **_DETAILS)
async def unload_adapter(context: RequestContext, request: Request) -> Response:
    """Cease to serve a LoRA adapter. Its open requests finish."""
    raw, fields = await read_body(request)
    name = convert_exactly(fields, UnloadAdapter).lora_name.strip()
    await _here_or_in_successor(raw, context.app.adapters.unload(name))
    log_admin_action(request, "unload adapter", name)
    return PlainTextResponse(f"Success: LoRA adapter '{name}' removed successfully.")


def _base(context: RequestContext, asked: str | None, adapter: str) -> ServedModel:
    able = [served for served in context.app.models if served.config.takes_adapters]
    present = [served for served in able if adapter in served.adapters]
    chosen = (
        [served for served in able if asked in served.config.names] if asked else present or able
    )
    if len(chosen) != 1:
        names = ", ".join(repr(served.name) for served in able)
        message = f"`base_model_name` must name one of the models that have --enable-lora: {names}."
        raise invalid("base_model_name", message)
    return chosen[0]


async def _here_or_in_successor(body: bytes, change: Awaitable[None]) -> None:
    try:
        await change
    except FrontReleasedError:
        raise FrontReplaced(body) from None
