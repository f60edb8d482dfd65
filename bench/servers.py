"""Starts and stops the servers that the benchmarks measure."""

import contextlib
import json
import math
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from bench.errors import BenchError
from gateway.workers.keys import write_keys

START_LIMIT_SECONDS = 900
QUIET_SECONDS, QUIET_SHARE = 1, 0.1
LOG_END_CHARS = 8000

# For vLLM's CPU build on a small machine, where the engine shares cores with server and client.
CPU_ENVIRONMENT = {
    "VLLM_CPU_KVCACHE_SPACE": "2",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}
STAY_LOCAL = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}

SIMULATED = "bench.simulated:SimulatedEngine"
ROOT = Path(__file__).parent.parent


@dataclass(frozen=True)
class ServerProcess:
    url: str
    root: psutil.Process  # the command's own

    @property
    def workers(self) -> list[psutil.Process]:
        return children_running(self.root, "engine_worker")

    @property
    def serving_workers(self) -> list[psutil.Process]:
        """Without a spare."""
        with urllib.request.urlopen(f"{self.url}/status") as reply:
            pids = [r["pid"] for model in json.load(reply)["models"] for r in model["replicas"]]
        return [worker for worker in self.workers if worker.pid in pids]

    @property
    def fronts(self) -> list[psutil.Process]:
        return children_running(self.root, "gateway.front")

    @property
    def front(self) -> psutil.Process:
        """Headrace's, while it has only one."""
        [front] = self.fronts
        return front

    def wait_until_whole(self, replicas: int, most_spares: int = 0) -> None:
        """Until every replica is ready, and no other worker or front is starting or stopping."""
        deadline = time.monotonic() + START_LIMIT_SECONDS
        counts = [(replicas + spares, 1) for spares in range(most_spares + 1)]
        while (
            _states(self.url) != ["ready"] * replicas
            or (len(self.workers), len(self.fronts)) not in counts
        ):
            if time.monotonic() > deadline or "failed" in _states(self.url):
                raise BenchError(f"the replicas are {_states(self.url)}")
            time.sleep(0.1)

    def wait_until_quiet(self) -> None:
        """Until no worker is at work, and so a spare has done its imports."""
        deadline, before = time.monotonic() + START_LIMIT_SECONDS, -math.inf
        while time.monotonic() < deadline and (workers := self.workers):
            with contextlib.suppress(psutil.Error):
                family = [p for worker in workers for p in (worker, *worker.children(True))]
                used = sum(sum(process.cpu_times()[:4]) for process in family)
                if abs(used - before) < QUIET_SHARE * QUIET_SECONDS:
                    return
                before = used
            time.sleep(QUIET_SECONDS)


def children_running(parent: psutil.Process, module: str) -> list[psutil.Process]:
    found = []
    for child in parent.children():
        with contextlib.suppress(psutil.Error):
            if module in child.cmdline():
                found.append(child)
    return found


@contextlib.contextmanager
def running(
    command: list[str], bin_dir: Path, environment: dict[str, str]
) -> Iterator[ServerProcess]:
    port = _free_port()
    address = ["--host", "127.0.0.1", "--port", str(port)]
    with started([*command, *address], bin_dir, environment) as (process, fatal_error):
        if not _becomes_healthy(url := f"http://127.0.0.1:{port}", process):
            raise BenchError(f"{command[0]} did not start:\n{fatal_error()}")
        yield ServerProcess(url, psutil.Process(process.pid))


@contextlib.contextmanager
def started(
    command: list[str], bin_dir: Path, environment: dict[str, str], *descriptors: int
) -> Iterator[tuple[subprocess.Popen[bytes], Callable[[], str]]]:
    """A process, and a way to read the end of its output."""
    program, *arguments = command
    if not (bin_dir / program).exists():
        raise BenchError(f"{bin_dir} has no `{program}`; see docs/load.md")
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(
            [bin_dir / program, *arguments],
            stdout=log,
            stderr=log,
            env={"PYTHONPATH": str(ROOT), **STAY_LOCAL, **environment, **os.environ},
            start_new_session=True,
            pass_fds=descriptors,
        )
        try:
            yield process, lambda: Path(log.name).read_text(errors="replace")[-LOG_END_CHARS:]
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(20)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


@contextlib.contextmanager
def running_simulated(flags: list[str], engine: str = SIMULATED) -> Iterator[ServerProcess]:
    command = ["headrace", "serve", "simulated", "--engine", engine, "--disable-access-log"]
    with (
        tempfile.TemporaryDirectory() as state,
        running(
            [*command, "--state-dir", state, *flags], Path(sys.executable).parent, {}
        ) as server,
    ):
        yield server


@contextlib.contextmanager
def running_simulated_remotely(flags: list[str]) -> Iterator[ServerProcess]:
    """A front with no replica of its own, and one worker that joins it over loopback."""
    with tempfile.TemporaryDirectory() as folder:
        front_key, worker_key = map(str, write_keys(Path(folder)))
        address = f"tcp://127.0.0.1:{_free_port()}"
        worker = ["headrace", "worker", "simulated", "--connect", address, "--link-key", worker_key]
        link = ["--replicas", "0", "--accept-workers", address, "--link-key", front_key]
        with (
            started(worker, Path(sys.executable).parent, {}),
            running_simulated([*link, *flags]) as server,
        ):
            yield server


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def _becomes_healthy(url: str, process: subprocess.Popen[bytes]) -> bool:
    deadline = time.monotonic() + START_LIMIT_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError), urllib.request.urlopen(f"{url}/health", timeout=5):
            return True
        time.sleep(0.1)
    return False


def _states(url: str) -> list[str]:
    try:
        response = urllib.request.urlopen(f"{url}/health", timeout=5)
    except urllib.error.HTTPError as unhealthy:
        response = unhealthy
    with response:
        return [replica["state"] for replica in json.load(response)["replicas"]]
