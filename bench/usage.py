"""The CPU time and memory of each of a server's processes, over a run."""

import contextlib
from dataclasses import dataclass

import psutil

_ENGINE_SIGNS = ("engine_worker", "EngineCore", "VLLM::Worker", "bare_engine")
_NAMES = {
    "vllm-rs": "Rust front",
    "APIServer": "API server",
    "resource_tracker": "helper",
    "gateway.front": "front",
}


@dataclass
class ProcessUsage:
    name: str
    is_engine: bool  # all others count as the front
    cpu_seconds: float = 0
    peak_mib: float = 0


class UsageWatch:
    def __init__(self, root: psutil.Process) -> None:
        self._watched: dict[psutil.Process, tuple[ProcessUsage, float]] = {}
        with contextlib.suppress(psutil.NoSuchProcess):  # the run's errors will tell of it
            for process in (root, *root.children(recursive=True)):
                with contextlib.suppress(psutil.NoSuchProcess):
                    usage = _describe(process, process == root)
                    self._watched[process] = usage, _cpu_seconds(process)

    def look(self) -> list[ProcessUsage]:
        """Memory is the resident size, at the highest that any look has seen."""
        for process, (usage, cpu_before) in self._watched.items():
            with contextlib.suppress(psutil.NoSuchProcess):
                usage.cpu_seconds = _cpu_seconds(process) - cpu_before
                usage.peak_mib = max(usage.peak_mib, process.memory_info().rss / 2**20)
        return [usage for usage, _ in self._watched.values()]


def _describe(process: psutil.Process, is_root: bool) -> ProcessUsage:
    command = " ".join(process.cmdline()[:5])
    if "engine_worker" in command and any(map(_is_core, process.children())):
        return ProcessUsage("text", is_engine=False)  # what vLLM's servers do in their fronts
    if any(sign in command for sign in _ENGINE_SIGNS):
        # A worker's lifeline is a fork of it that sleeps.
        is_lifeline = "engine_worker" in command and process.num_threads() == 1
        return ProcessUsage("helper" if is_lifeline else "engine", is_engine=True)
    name = next((name for sign, name in _NAMES.items() if sign in command), "other")
    return ProcessUsage("main" if is_root else name, is_engine=False)


def _is_core(process: psutil.Process) -> bool:
    return "EngineCore" in " ".join(process.cmdline())


def _cpu_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system
