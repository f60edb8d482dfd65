"""Shares the machine's GPUs and cores out among replicas, through their environments."""

import logging
import os
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass

log = logging.getLogger("headrace")

_GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")


@dataclass(frozen=True)
class Share:
    environment: dict[str, str]
    gpus: str | None = None


def share_out(replicas: int, environment: Mapping[str, str]) -> list[Share]:
    if replicas == 1:
        return [Share({})]
    # Compute threads wait for each other, so there must be no more of them than cores.
    threads = max(1, (_core_count() - 1) // replicas)
    common = {"OMP_NUM_THREADS": environment.get("OMP_NUM_THREADS", str(threads))}
    variable, gpus = _gpus(environment)
    if not gpus:
        return [Share(common)] * replicas
    if len(gpus) < replicas:
        log.warning("Replicas share GPUs, so each needs a lower --gpu-memory-utilization")
    each = max(1, len(gpus) // replicas)
    starts = [number * each % len(gpus) for number in range(replicas)]
    lists = [",".join(gpus[start : start + each]) for start in starts]
    return [Share({**common, variable: listed}, listed) for listed in lists]


def _gpus(environment: Mapping[str, str]) -> tuple[str, list[str]]:
    for variable in _GPU_VARIABLES:
        if variable in environment:
            names = [name.strip() for name in environment[variable].split(",")]
            return variable, [name for name in names if name not in ("", "-1")]
    query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
    try:
        listed = subprocess.check_output(query, text=True, timeout=30, env=environment)
    except (OSError, subprocess.SubprocessError):
        listed = ""
    return _GPU_VARIABLES[0], listed.split()


def _core_count() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
