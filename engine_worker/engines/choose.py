"""Turns `--engine` into a loaded engine."""

import contextlib
import importlib.util
import pkgutil
import sys
from collections.abc import Callable

from engine_worker import log
from engine_worker.engines.devices import has_nvidia_gpu
from engine_worker.engines.protocol import Engine
from engine_worker.stepping.core_process import CoreProcess
from engine_worker.weights.download import require_folder_if_a_path, require_hub_if_needed
from shared.control import BUILT_IN_ENGINES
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


def import_ahead(name: str) -> None:
    """For a spare. Whatever fails here is tried again, and reported, when a model is loaded."""
    if name == "auto":
        name = "portable" if _obstacle_to_vllm() else "vllm"
    with contextlib.suppress(Exception):
        pkgutil.resolve_name(BUILT_IN[name])
        importlib.import_module("engine_worker.weights.adapter_cache")
        if name == "vllm":
            pkgutil.resolve_name("engine_worker.engines.vllm.compat.ahead:work_ahead")()
        else:
            importlib.import_module("transformers.modeling_layers")
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        sys.exit("A spare worker would hold GPU memory, so there is none")


def load_engine(settings: EngineSettings, begin: Callable[[str], object] = str) -> Engine:
    """`begin` is told when the weights are next. No thread may have started before that."""
    name = settings.engine
    if name in BUILT_IN_ENGINES:
        require_folder_if_a_path(settings.model)
        require_hub_if_needed(settings.model, settings.flags)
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
        engine_class: Callable[..., Engine] = pkgutil.resolve_name(BUILT_IN.get(name, name))
    except (ImportError, AttributeError, ValueError) as error:
        raise StartError(f"cannot import the engine {name!r}: {error}") from error
    core_class = getattr(engine_class, "core_class", None)
    core_process = CoreProcess(core_class) if core_class else None
    begin("reading the weights")
    if name in BUILT_IN:
        # Imported here, so that an engine without transformers starts quickly.
        from engine_worker.weights.adapter_cache import with_adapter_merged

        settings = with_adapter_merged(settings, name)
    if core_process is None:
        return engine_class(settings)
    core_process.begin_loading(settings)
    return engine_class(settings, core_process)


def _obstacle_to_vllm() -> str | None:
    if importlib.util.find_spec("vllm") is None:
        return _NOT_INSTALLED
    try:
        from engine_worker.engines.vllm.device import has_device

        return None if has_device() else "vLLM finds no device that it can use"
    except ImportError as error:
        return f"vLLM cannot be imported ({error})"
