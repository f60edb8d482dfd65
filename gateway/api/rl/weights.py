"""The routes by which a trainer finds the server and replaces its weights."""

import re
from ipaddress import IPv6Address, ip_address
from typing import Annotated

from msgspec import Meta, Struct
from starlette.requests import Request
from starlette.responses import JSONResponse

from gateway.api.body import convert, read_fields
from gateway.api.caller import Caller
from gateway.api.service import Service
from gateway.pool.weight_sync import WeightSync
from shared.errors import ErrorCode, RequestError, invalid

DTYPES = ("float32", "bfloat16", "float16", "float64")

_UUID = re.compile(r"(GPU-)?[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


class Communicator(Struct):
    host: str
    port: Annotated[int, Meta(ge=1, le=65535)]
    world_size: int
    client_device_uuid: str = ""


class Tensor(Struct):
    name: str
    dtype: str
    shape: list[int]


async def health(service: Service, caller: Caller, request: Request) -> JSONResponse:
    """TRL waits for this before it sends weights, so a replica that lacks them counts as up."""
    if not sync_of(service).is_up:
        service.dispatcher.require_engine()
        raise RequestError(ErrorCode.MODEL_LOADING, "A replica is still loading.")
    return JSONResponse({"status": "ok"})


async def world_size(service: Service, caller: Caller, request: Request) -> JSONResponse:
    return JSONResponse({"world_size": sync_of(service).world_size})


async def init_communicator(service: Service, caller: Caller, request: Request) -> JSONResponse:
    body, sync = convert(await read_fields(request), Communicator), sync_of(service)
    if sync.trainable.transport == "gloo" and _UUID.fullmatch(body.client_device_uuid):
        raise invalid(
            "client_device_uuid",
            "`client_device_uuid` names a GPU, whose trainer would wait for NCCL, but this engine "
            "takes weights over gloo.",
        )
    host = _listening_address(body.host, request.scope["server"][0])
    await sync.join(host, body.port, body.world_size, body.client_device_uuid.removeprefix("GPU-"))
    return _message("Request received, initializing communicator")


async def update_named_param(service: Service, caller: Caller, request: Request) -> JSONResponse:
    body, sync = convert(await read_fields(request), Tensor), sync_of(service)
    tensors = sync.trainable.tensors
    if (shape := tensors.shapes.get(body.name)) is None:
        raise invalid("name", f"The model has no tensor with the `name` {body.name[:200]!r}.")
    if body.shape != shape:
        raise invalid("shape", f"The `shape` of {body.name} is {shape}, not {body.shape[:8]}.")
    if (dtype := body.dtype.removeprefix("torch.")) not in DTYPES:
        raise invalid("dtype", f"`dtype` must be one of torch's {', '.join(DTYPES)}.")
    await sync.receive(tensors.tied.get(body.name, body.name), dtype, shape)
    return _message("Request received, updating named parameter")


async def reset_prefix_cache(service: Service, caller: Caller, request: Request) -> JSONResponse:
    is_reset = await sync_of(service).reset_cache()
    return _message(f"Request received, resetting prefix cache status: {is_reset}")


async def close_communicator(service: Service, caller: Caller, request: Request) -> JSONResponse:
    await sync_of(service).leave()
    return _message("Request received, closing communicator")


def sync_of(service: Service) -> WeightSync:
    assert service.weight_sync
    return service.weight_sync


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
