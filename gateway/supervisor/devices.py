"""Shares the machine's GPUs and cores out among replicas, through their environments."""

import os
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass

from gateway import log

_GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")


@dataclass(frozen=True)
class Devices:
    environment: dict[str, str]
    gpus: str | None = None


def assign_devices(
    wants: list[tuple[int, list[str]]], environment: Mapping[str, str]
) -> list[list[Devices]]:
    """Each model wants a number of replicas, and may name its GPUs. The others share the rest."""
    if wants == [(1, [])]:
        return [[Devices({}, ",".join(_gpus(environment)[1]) or None)]]
    if not any(replicas for replicas, _ in wants):
        return [[] for _ in wants]
    # Compute threads wait for each other, so there must be no more of them than cores.
    total = sum(replicas for replicas, _ in wants)
    threads = environment.get("OMP_NUM_THREADS", str(max(1, (_core_count() - 1) // total)))
    common = {"OMP_NUM_THREADS": threads} if total > 1 else {}
    variable, visible = _gpus(environment)
    named = {gpu for _, gpus in wants for gpu in gpus}
    rest = [gpu for gpu in visible if gpu not in named] or visible
    of_rest = iter(_split(rest, sum(replicas for replicas, gpus in wants if not gpus)))
    lists = [
        _split(gpus, replicas) if gpus else [next(of_rest) for _ in range(replicas)]
        for replicas, gpus in wants
    ]
    taken = [[gpu for gpus in own if gpus for gpu in gpus.split(",")] for own in lists]
    if any(len(set(own)) < len(own) for own in taken):
        log.warning("Replicas share GPUs, so each needs a lower --gpu-memory-utilization")
    return [
        [
            Devices({**common, variable: gpus}, gpus) if gpus else Devices(common)
            for gpus in of_model
        ]
        for of_model in lists
    ]


def _split(gpus: list[str], replicas: int) -> list[str]:
    each = max(1, len(gpus) // max(1, replicas))
    starts = [number * each % max(1, len(gpus)) for number in range(replicas)]
    return [",".join(gpus[start : start + each]) for start in starts]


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
