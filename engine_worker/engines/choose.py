"""Turns `--engine` into a loaded engine."""

import importlib.util
import pkgutil
import sys
from collections.abc import Callable

from engine_worker import log
from engine_worker.engines.devices import has_nvidia_gpu
from engine_worker.engines.protocol import Engine
from shared.errors import StartError
from shared.settings import EngineSettings

BUILT_IN = {
    "vllm": "engine_worker.engines.vllm.engine:VllmEngine",
    "portable": "engine_worker.engines.portable.load:load",
}

_NOT_INSTALLED = "vLLM is not installed (it comes with the `vllm` extra)"
_HOW = (
    "To get it, run `uv run --extra vllm headrace serve` in Headrace's checkout, or "
    "`pip install '/path/to/checkout[vllm]'`"
)


def load_engine(settings: EngineSettings) -> Engine:
    name = settings.engine
    if name == "auto":
        obstacle = _obstacle_to_vllm()
        name = "portable" if obstacle else "vllm"
        log.info(
            "Using the %s engine, as %s", name, obstacle or "vLLM has a device that it can use"
        )
        if obstacle == _NOT_INSTALLED and sys.platform == "linux" and has_nvidia_gpu():
            log.warning("This machine has an NVIDIA GPU, on which vLLM is much faster. %s", _HOW)
    elif name == "vllm" and (obstacle := _obstacle_to_vllm()):
        raise StartError(f"--engine vllm cannot be used, as {obstacle}")
    try:
        engine_class: Callable[[EngineSettings], Engine] = pkgutil.resolve_name(
            BUILT_IN.get(name, name)
        )
    except (ImportError, AttributeError, ValueError) as error:
        raise StartError(f"cannot import the engine {name!r}: {error}") from error
    if name in BUILT_IN:
        # Imported here, so that an engine without transformers starts quickly.
        from engine_worker.weights.adapter_cache import with_adapter_merged

        settings = with_adapter_merged(settings, name)
    return engine_class(settings)


def _obstacle_to_vllm() -> str | None:
    if importlib.util.find_spec("vllm") is None:
        return _NOT_INSTALLED
    try:
        from engine_worker.engines.vllm.device import has_device

        return None if has_device() else "vLLM finds no device that it can use"
    except ImportError as error:
        return f"vLLM cannot be imported ({error})"
