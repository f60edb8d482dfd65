"""Tells the supervisor what a config asks for, so that it need not understand the config."""

import contextlib
import hashlib
import importlib.util
import json
from typing import Any

import msgspec

from gateway.api.core.context import AppState
from gateway.config.flags import by_flag
from gateway.config.keys import is_from_environment
from gateway.config.listing import key_settings, model_settings, server_settings
from gateway.config.schema import ModelConfig, ServerConfig
from gateway.models.served_model import ServedModel
from gateway.supervisor.messages import PoolSpec, Wanted
from gateway.workers.status import WorkerSpec
from shared.wire import PROTOCOL_VERSION

VLLM_MEMORY_SHARE = 0.92


def wanted_by(app: AppState, files: dict[str, str]) -> Wanted:
    config, models = app.config, app.models
    settings = server_settings(config) | {"TLS": bool(config.tls.ssl_certfile), "Ray": _ray(config)}
    for served in models:
        suffix = f" of {served.name}" if len(models) > 1 else ""
        settings |= {name + suffix: value for name, value in model_settings(served.config).items()}
    return Wanted(
        [_pool(served, config) for served in models],
        files,
        {name: _digest(value) for name, value in settings.items()},
        {key.name: _digest(key_settings(key)) for key in config.keys},
        [key.name for key in config.keys if is_from_environment(key, config.access)],
        config.secret_variables,
        config.log.log_level,
        config.logs_prompts,
        config.network.front_stall_timeout,
        app.keyring.is_open,
    )


def _pool(served: ServedModel, config: ServerConfig) -> PoolSpec:
    replicas, engine = served.config.replicas, msgspec.to_builtins(served.settings)
    is_spread = config.has_remote_workers(served.config)
    worker = WorkerSpec(PROTOCOL_VERSION, engine, replicas.stall_timeout, is_spread)
    local = 0 if replicas.ray_address else replicas.replicas
    return PoolSpec(
        *(served.config.names, worker, local, replicas.gpus),
        memory_share=_memory_share(served.config),
        idle_timeout=replicas.idle_timeout,
        max_loaded=config.general.max_loaded_models,
        is_pinned=config.is_pinned(served.config),
    )


def _memory_share(model: ModelConfig) -> float:
    """Of each of its GPUs. Only vLLM sets a part aside without being told to."""
    given = by_flag(model.engine_flags)
    with contextlib.suppress(LookupError, ValueError):  # the engine refuses a wrong value
        if 0 <= (share := float(given["gpu-memory-utilization"][0])) <= 1:
            return share
    engine = model.engine.engine
    is_vllm = engine == "vllm" or (engine == "auto" and importlib.util.find_spec("vllm"))
    return VLLM_MEMORY_SHARE if is_vllm and "kv-cache-memory-bytes" not in given else 0


def _ray(config: ServerConfig) -> list[Any]:
    """What Ray has been asked to place."""
    return [
        [model.engine.model, model.names[0], ray.ray_address, ray.replicas, ray.ray_resources]
        for model in config.models
        if (ray := model.replicas).ray_address
    ]


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]
