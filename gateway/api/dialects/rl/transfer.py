"""vLLM's routes for weight transfer, and an update from a folder."""

import math
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from starlette.requests import Request
from starlette.responses import JSONResponse

from gateway.api.core.admin_log import log_admin_action
from gateway.api.core.body import convert_exactly, read_fields, read_object
from gateway.api.core.context import RequestContext
from gateway.api.core.route import Access
from gateway.api.dialects.rl.common import (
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
from gateway.config import values
from gateway.models.training.weight_sync import Phase
from shared.capabilities import FLOATS, Tensors
from shared.errors import ErrorCode, RequestError, invalid, unsupported
from shared.weight_sync import Join, Packing, TensorSpec

_INIT, _START = "/init_weight_transfer_engine", "/start_weight_update"

_Label = Annotated[str, Meta(min_length=1, max_length=256)]
_Rank = Annotated[int, Meta(ge=0, lt=2**16)]


class InitInfo(Struct, forbid_unknown_fields=True):
    master_address: Annotated[str, Meta(min_length=1, max_length=256)]
    master_port: Port
    rank_offset: _Rank
    world_size: _Rank
    packed: bool = False
    packed_buffer_size_bytes: Annotated[int, Meta(ge=16, le=2**36)] = 2**30
    packed_num_buffers: Annotated[int, Meta(ge=1, le=16)] = 2
    # These two only make vLLM's own load quicker.
    use_load_plan: bool = False
    metadata: Any = None


class Init(Struct):
    init_info: InitInfo


class Start(Struct):
    is_checkpoint_format: Literal[True] = True


class UpdateInfo(Struct, forbid_unknown_fields=True):
    names: list[str] = []
    dtype_names: list[str] = []
    shapes: list[list[Annotated[int, Meta(ge=0)]]] = []
    src: _Rank = 0


class Update(Struct):
    update_info: UpdateInfo


class Finish(Struct):
    weight_version: _Label | None = None


class FromDisk(Finish, kw_only=True):
    model_path: Annotated[str, Meta(min_length=1, max_length=4096)]


@rl_route("POST", _INIT, Access.ADMIN, body=(Init,))
async def init_transfer(context: RequestContext, request: Request) -> JSONResponse:
    """Join a trainer's group, and wait until it has formed."""
    info, sync = convert_exactly(await read_fields(request), Init).init_info, sync_of(context)
    require_joinable(context)
    if not 0 < info.rank_offset < info.world_size:
        raise invalid("init_info", "`rank_offset` must be above 0 and below `world_size`.")
    own_host, packing = "", None
    if info.packed:
        packing = Packing(info.packed_buffer_size_bytes, info.packed_num_buffers)
    if (transport := sync.trainable.transport) == "gloo":
        own_host = own_address("0.0.0.0", request.scope["server"][0])
        if packing:
            text = "`packed` needs NCCL, and this engine takes weights over gloo."
            raise unsupported("init_info", text)
    place = info.master_address, info.master_port, info.rank_offset, info.world_size
    log_admin_action(request, "join trainer", f"{info.master_address}:{info.master_port}")
    await sync.join(Join(transport, *place, sync.timeout, own_host, packing=packing))
    if absence := (await sync.outcome()).group.absence:
        hint = " The server is one rank, so with one trainer `world_size` is 2."
        text = f"There is no group, as {absence}.{hint * (info.world_size > 2)}"
        raise RequestError(ErrorCode.CONFLICT, text)
    return message("Weight transfer initialized")


@rl_route("POST", "/shutdown_weight_transfer_engine", Access.ADMIN)
async def shut_down_transfer(context: RequestContext, request: Request) -> JSONResponse:
    """Leave a trainer's group."""
    await read_object(request)
    log_admin_action(request, "leave trainer")
    await sync_of(context).leave()
    return message("Weight transfer shut down")


@rl_route("POST", _START, Access.ADMIN, body=(Start,))
async def start_update(context: RequestContext, request: Request) -> JSONResponse:
    """Begin a weight update."""
    convert_exactly(await read_object(request), Start)
    require_group(await (sync := sync_of(context)).outcome(), _INIT)
    await sync.begin()
    return message("Weight update started")


@rl_route("POST", "/update_weights", Access.ADMIN, body=(Update,))
async def update_weights(context: RequestContext, request: Request) -> JSONResponse:
    """Receive the tensors that the trainer is broadcasting."""
    info, sync = convert_exactly(await read_fields(request), Update).update_info, sync_of(context)
    tensors = _receivable(info, known := sync.trainable.tensors)
    require_group(state := await sync.outcome(), _INIT)
    fault = next((fault[1] for fault in map(known.fault_in, tensors) if fault), None)
    reason = fault and f"a tensor was wrong ({fault.rstrip('.')})"
    if state.phase is Phase.NONE:
        reason = state.breakage or "it had not begun, or had already ended"
    await sync.receive(tensors, info.src, reason)
    state = await sync.outcome()
    if fault:
        raise invalid("update_info", fault)
    require_group(state, _INIT)
    require_unbroken(state, _START)
    return message("Weights updated")


@rl_route("POST", "/finish_weight_update", Access.ADMIN, body=(Finish,))
async def finish_update(context: RequestContext, request: Request) -> JSONResponse:
    """Have every replica load the update."""
    body, sync = convert_exactly(await read_object(request), Finish), sync_of(context)
    require_unbroken(await sync.outcome(), _START)
    log_admin_action(request, "end weight update")
    if not await sync.finish(body.weight_version):
        raise RequestError(ErrorCode.CONFLICT, "No tensor has come since the last update.")
    return _version(context, "Weight update finished")


@rl_route("POST", "/update_weights_from_disk", Access.ADMIN, body=(FromDisk,))
async def update_from_disk(context: RequestContext, request: Request) -> JSONResponse:
    """Have every replica load a checkpoint."""
    body = convert_exactly(await read_fields(request), FromDisk)
    source = values.model(body.model_path.strip())
    await sync_of(context).load_checkpoint(source, body.weight_version)
    log_admin_action(request, "load checkpoint", source)
    return _version(context, "Weights updated")


def _receivable(info: UpdateInfo, known: Tensors) -> list[TensorSpec]:
    """Wrong tensors are received too, but only within the bounds of right ones."""
    if not len(info.names) == len(info.dtype_names) == len(info.shapes):
        raise invalid("update_info", "`names`, `dtype_names` and `shapes` must be equally long.")
    dtypes = [dtype.removeprefix("torch.") for dtype in info.dtype_names]
    tensors = list(map(TensorSpec, info.names, dtypes, info.shapes))
    takes, largest = {*FLOATS, *known.dtypes.values()}, max(map(math.prod, known.shapes.values()))
    for tensor in tensors:
        is_huge = len(tensor.shape) > 8 or math.prod(tensor.shape) > 2 * largest
        if (is_huge or tensor.dtype not in takes) and (fault := known.fault_in(tensor)):
            raise invalid("update_info", fault[1])
    return tensors


def _version(context: RequestContext, text: str) -> JSONResponse:
    label = trained_model(context).dispatcher.updates.label
    return JSONResponse({"message": text, "weight_version": label})
