"""The routes by which a trainer finds the server and replaces its weights."""

import re
from functools import partial
from ipaddress import IPv6Address, ip_address
from typing import Annotated

from msgspec import Meta, Struct
from starlette.requests import Request
from starlette.responses import JSONResponse

from gateway.api.core.admin_log import log_admin_action
from gateway.api.core.body import convert, read_fields
from gateway.api.core.context import RequestContext
from gateway.api.core.route import Access, route
from gateway.models.served_model import ServedModel
from gateway.models.weight_sync import WeightSync
from shared.errors import ErrorCode, RequestError, invalid

DTYPES = ("float32", "bfloat16", "float16", "float64")

_UUID = re.compile(r"(GPU-)?[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


rl_route = partial(
    route,
    is_enabled=lambda config: any(model.rl.enable_rl for model in config.models),
    hint="It comes with --enable-rl.",
)


class Communicator(Struct):
    host: str
    port: Annotated[int, Meta(ge=1, le=65535)]
    world_size: int
    client_device_uuid: str = ""


class Tensor(Struct):
    name: str
    dtype: str
    shape: list[int]


@rl_route("GET", "/health/", Access.PUBLIC)
async def health(context: RequestContext, request: Request) -> JSONResponse:
    """Tell a trainer that the server is up."""
    # TRL waits for this before it sends weights, so a replica that lacks them counts as up.
    if not sync_of(context).is_up:
        trained_model(context).dispatcher.require_engine()
        raise RequestError(ErrorCode.MODEL_LOADING, "A replica is still loading.")
    return JSONResponse({"status": "ok"})


@rl_route("GET", "/get_world_size/", Access.ADMIN)
async def world_size(context: RequestContext, request: Request) -> JSONResponse:
    """Count the ranks that take weights."""
    return JSONResponse({"world_size": sync_of(context).world_size})


@rl_route("POST", "/init_communicator/", Access.ADMIN, body=(Communicator,))
async def init_communicator(context: RequestContext, request: Request) -> JSONResponse:
    """Join a trainer's group."""
    body, sync = convert(await read_fields(request), Communicator), sync_of(context)
    if sync.trainable.transport == "gloo" and _UUID.fullmatch(body.client_device_uuid):
        raise invalid(
            "client_device_uuid",
            "`client_device_uuid` names a GPU, whose trainer would wait for NCCL, but this engine "
            "takes weights over gloo.",
        )
    host = _listening_address(body.host, request.scope["server"][0])
    log_admin_action(request, "join trainer", f"{host}:{body.port}")
    await sync.join(host, body.port, body.world_size, body.client_device_uuid.removeprefix("GPU-"))
    return _message("Request received, initializing communicator")


@rl_route("POST", "/update_named_param/", Access.ADMIN, body=(Tensor,))
async def update_named_param(context: RequestContext, request: Request) -> JSONResponse:
    """Receive one tensor."""
    body, sync = convert(await read_fields(request), Tensor), sync_of(context)
    tensors = sync.trainable.tensors
    if (shape := tensors.shapes.get(body.name)) is None:
        raise invalid("name", f"The model has no tensor with the `name` {body.name[:200]!r}.")
    if body.shape != shape:
        raise invalid("shape", f"The `shape` of {body.name} is {shape}, not {body.shape[:8]}.")
    if (dtype := body.dtype.removeprefix("torch.")) not in DTYPES:
        raise invalid("dtype", f"`dtype` must be one of torch's {', '.join(DTYPES)}.")
    await sync.receive(tensors.tied.get(body.name, body.name), dtype, shape)
    return _message("Request received, updating named parameter")


@rl_route("POST", "/reset_prefix_cache/", Access.ADMIN)
async def reset_prefix_cache(context: RequestContext, request: Request) -> JSONResponse:
    """End a weight update."""
    log_admin_action(request, "end weight update")
    is_reset = await sync_of(context).reset_cache()
    return _message(f"Request received, resetting prefix cache status: {is_reset}")


@rl_route("POST", "/close_communicator/", Access.ADMIN)
async def close_communicator(context: RequestContext, request: Request) -> JSONResponse:
    """Leave a trainer's group."""
    log_admin_action(request, "leave trainer")
    await sync_of(context).leave()
    return _message("Request received, closing communicator")


def trained_model(context: RequestContext) -> ServedModel:
    return next(served for served in context.app.models if served.weight_sync)


def sync_of(context: RequestContext) -> WeightSync:
    sync = trained_model(context).weight_sync
    assert sync
    return sync


def _listening_address(asked: str, reached: str) -> str:
    """TRL asks for every interface, and needs only the one by which it reached the server.

    That matters, because the rendezvous unpickles what it reads.
    """
    host = {"0.0.0.0": reached, "localhost": "127.0.0.1"}.get(asked, asked)
    try:
        address = ip_address(host)
    except ValueError:
        raise invalid(
            "host", "`host` must be 0.0.0.0, or an IPv4 address of this server."
        ) from None
    if isinstance(address, IPv6Address):
        if not (address.ipv4_mapped or address.is_loopback):
            raise invalid("host", "The group needs an IPv4 address as its `host`.")
        return str(address.ipv4_mapped or "127.0.0.1")
    return host


def _message(text: str) -> JSONResponse:
    return JSONResponse({"message": text})
