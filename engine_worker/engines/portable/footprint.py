"""Refuses a model that cannot fit in this machine's memory, before the kernel kills the worker."""

import argparse
import contextlib
from pathlib import Path

import psutil
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from engine_worker.engines.portable.options import dtype_of, source_of
from shared.errors import StartError

# A container sees its own control group here.
_GROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")


def require_memory(model: str, options: argparse.Namespace) -> None:
    """It goes by the config, so nothing large is downloaded first."""
    config = AutoConfig.from_pretrained(model, **source_of(options))
    if options.device != "cpu" or getattr(config, "quantization_config", None):
        return
    with torch.device("meta"):
        network = AutoModelForCausalLM.from_config(
            config, trust_remote_code=options.trust_remote_code
        )
    dtype = dtype_of(options)
    needed = network.num_parameters() * getattr(torch, dtype).itemsize
    if needed > (there := _memory()):
        is_half_enough = dtype == "float32" and needed / 2 < there
        halve = f"Pass --dtype bfloat16, which needs {_gib(needed / 2)}, or choose"
        raise StartError(
            f"the weights of {model!r} need {_gib(needed)} in {dtype}, and this machine has "
            f"{_gib(there)} of memory. {halve if is_half_enough else 'Choose'} a smaller model"
        )


def _memory() -> int:
    total = psutil.virtual_memory().total + psutil.swap_memory().total
    with contextlib.suppress(OSError, ValueError):  # the second if it is "max"
        total = min(total, int(_GROUP_LIMIT.read_text()))
    return int(total)


def _gib(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB"
