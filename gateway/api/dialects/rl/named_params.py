"""The routes by which TRL 0.21 finds the server, and sends it one tensor at a time."""

import re

from msgspec import Struct
from starlette.requests import Request
from starlette.responses import JSONResponse

from gateway.api.core.admin_log import log_admin_action
from gateway.api.core.body import convert, read_fields, read_object
from gateway.api.core.context import RequestContext
from gateway.api.core.route import Access
from gateway.api.dialects.rl.common import (
    SERVER_RANKS,
    Port,
    message,
    own_address,
    require_group,
    require_joinable,
    require_unbroken,
    rl_route,
    sync_of,
    trained_model,
)
from gateway.scheduler.replica import ReplicaState
from shared.errors import ErrorCode, RequestError, invalid
from shared.weight_sync import Join, TensorSpec

_TRAINER = SERVER_RANKS  # the last rank
_UUID = re.compile(r"(GPU-)?[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


class Communicator(Struct):
    host: str
    port: Port
    world_size: int
    client_device_uuid: str = ""


class Tensor(Struct):
    name: str
    dtype: str
    shape: list[int]


@rl_route("GET", "/health/", Access.PUBLIC)
async def health(context: RequestContext, request: Request) -> JSONResponse:
    """Tell a trainer that every replica is up."""
    served = trained_model(context)
    served.dispatcher.require_engine()
    if not all(h.worker or h.state is ReplicaState.FAILED for h in served.replicas.handles):
        raise RequestError(ErrorCode.MODEL_LOADING, "A replica is still loading.")
    return JSONResponse({"status": "ok"})


@rl_route("GET", "/get_world_size/", Access.ADMIN)
async def world_size(context: RequestContext, request: Request) -> JSONResponse:
    """Count the server's ranks in a trainer's group."""
    return JSONResponse({"world_size": SERVER_RANKS})


@rl_route("POST", "/init_communicator/", Access.ADMIN, body=(Communicator,))
async def init_communicator(context: RequestContext, request: Request) -> JSONResponse:
    """Join a trainer's group."""
    body, sync = convert(await read_fields(request), Communicator), sync_of(context)
    require_joinable(context)
    if body.world_size != _TRAINER + 1:
        raise invalid("world_size", f"`world_size` must be {_TRAINER + 1}, with the trainer.")
    _check_gpu(context, body.client_device_uuid)
    host = own_address(body.host, request.scope["server"][0])
    log_admin_action(request, "join trainer", f"{host}:{body.port}")
    place = host, body.port, 0, body.world_size
    await sync.join(Join(sync.trainable.transport, *place, sync.timeout, host, has_barriers=True))
    return message("Request received, initializing communicator")


@rl_route("POST", "/update_named_param/", Access.ADMIN, body=(Tensor,))
async def update_named_param(context: RequestContext, request: Request) -> JSONResponse:
    """Receive one tensor."""
    body, sync = convert(await read_fields(request), Tensor), sync_of(context)
    tensor = TensorSpec(body.name, body.dtype.removeprefix("torch."), body.shape)
    if fault := sync.trainable.tensors.fault_in(tensor):
        raise invalid(*fault)
    require_group(state := await sync.outcome(), "/init_communicator/")
    require_unbroken(state, "/init_communicator/")
    await sync.receive([tensor], _TRAINER, None)
    return message("Request received, updating named parameter")


@rl_route("POST", "/reset_prefix_cache/", Access.ADMIN)
async def reset_prefix_cache(context: RequestContext, request: Request) -> JSONResponse:
    """End a weight update."""
    await read_object(request)
    log_admin_action(request, "end weight update")
    sync = sync_of(context)
    is_reset = await sync.finish() or await sync.reset_caches()
    return message(f"Request received, resetting prefix cache status: {is_reset}")


@rl_route("POST", "/close_communicator/", Access.ADMIN)
async def close_communicator(context: RequestContext, request: Request) -> JSONResponse:
    """Leave a trainer's group."""
    await read_object(request)
    log_admin_action(request, "leave trainer")
    await sync_of(context).leave()
    return message("Request received, closing communicator")


def _check_gpu(context: RequestContext, uuid: str) -> None:
    field = "client_device_uuid"
    if sync_of(context).trainable.transport == "gloo" and _UUID.fullmatch(uuid):
        raise invalid(
            field,
            f"`{field}` names a GPU, whose trainer would wait for NCCL, but this engine takes "
            "weights over gloo.",
        )
    workers = trained_model(context).replicas.attachments.values()
    if uuid and any(uuid.removeprefix("GPU-") in worker.gpu_uuids for worker in workers):
        raise invalid(field, f"`{field}` is a GPU of this server. A trainer needs its own.")
