"""vLLM's routes by which a trainer learns about the server, pauses it and empties its caches."""

from msgspec import Struct
from starlette.requests import Request
from starlette.responses import JSONResponse

from gateway.api.core.admin_log import log_admin_action
from gateway.api.core.body import convert_exactly, read_object
from gateway.api.core.context import RequestContext
from gateway.api.core.route import Access
from gateway.api.dialects.rl.common import SERVER_RANKS, can_join, rl_route, sync_of, trained_model
from gateway.models.training.weight_sync import PauseMode


class Pause(Struct):
    mode: PauseMode = "abort"
    clear_cache: bool = True  # an update empties it in any case


@rl_route("GET", "/server_info", Access.ADMIN)
async def server_info(context: RequestContext, request: Request) -> JSONResponse:
    """Give those of vLLM's settings that trainers read."""
    served, trainable = trained_model(context), sync_of(context).trainable
    engine = served.dispatcher.capabilities
    assert engine
    lora = {"max_loras": engine.max_loras, "max_lora_rank": trainable.max_lora_rank}
    config = {
        "model_config": {
            "model": engine.model,
            "served_model_name": served.name,
            "max_model_len": engine.max_model_len,
            "dtype": trainable.dtype,
            "quantization": trainable.quantization,
            "logprobs_mode": trainable.logprobs_mode,
            "return_sampling_mask": False,
        },
        # TRL sends no adapter to more than one, as vLLM would load it on only one of them.
        "parallel_config": {"data_parallel_size": 1},
        "lora_config": lora if engine.max_loras else None,
        "weight_transfer_config": {"backend": trainable.transport} if can_join(context) else None,
    }
    return JSONResponse({"vllm_config": config})


@rl_route("GET", "/get_world_size", Access.ADMIN)
async def world_size(context: RequestContext, request: Request) -> JSONResponse:
    """Count the server's ranks in a trainer's group."""
    return JSONResponse({"world_size": SERVER_RANKS})


@rl_route("GET", "/weight_info", Access.ADMIN)
async def weight_info(context: RequestContext, request: Request) -> JSONResponse:
    """Give the version of the weights."""
    return JSONResponse({"weight_version": trained_model(context).dispatcher.updates.label})


@rl_route("POST", "/pause", Access.ADMIN, query=(Pause,))
async def pause(context: RequestContext, request: Request) -> JSONResponse:
    """Stop generating until /resume."""
    asked = convert_exactly(await read_object(request) | dict(request.query_params), Pause)
    log_admin_action(request, "pause", asked.mode)
    await (sync := sync_of(context)).pause(asked.mode)
    if asked.clear_cache:
        await sync.reset_caches()
    return JSONResponse({"status": "paused"})


@rl_route("POST", "/resume", Access.ADMIN)
async def resume(context: RequestContext, request: Request) -> JSONResponse:
    """Go on after /pause."""
    await read_object(request)
    log_admin_action(request, "resume")
    await sync_of(context).resume()
    return JSONResponse({"status": "resumed"})


@rl_route("GET", "/is_paused", Access.ADMIN)
async def is_paused(context: RequestContext, request: Request) -> JSONResponse:
    """Tell whether the model is paused."""
    return JSONResponse({"is_paused": sync_of(context).is_paused})


@rl_route("POST", "/reset_prefix_cache", Access.ADMIN)
@rl_route("POST", "/reset_encoder_cache", Access.ADMIN)
async def reset_caches(context: RequestContext, request: Request) -> JSONResponse:
    """Empty the prefix cache and the image cache."""
    await read_object(request)
    return JSONResponse({"success": await sync_of(context).reset_caches()})
