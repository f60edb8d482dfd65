"""Runs Headrace and `vllm serve` in turn, on the same engine, flags and requests."""

import statistics
import sys
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import uvloop

from bench.load import run_load
from bench.servers import Server, ServerError, running
from bench.workloads import Workload

COMMANDS = {
    "headrace": ["headrace", "serve", "--engine", "vllm"],
    "vllm serve": ["vllm", "serve"],
}
QUIET = ["--disable-uvicorn-access-log", "--disable-log-stats"]  # Headrace keeps neither


@dataclass(frozen=True)
class Setup:
    bin_dir: Path
    model: str
    flags: list[str]
    environment: dict[str, str]


@dataclass(frozen=True)
class Measurement:
    """Per token, vector or request: see `_unit`."""

    rate: float
    front_cpu_us: float
    front_mib: float


def compare(setup: Setup, workloads: list[Workload], rounds: int) -> str:
    runs: dict[tuple[str, str], list[Measurement]] = defaultdict(list)
    for round_number in range(rounds):
        # The order alternates, so that a machine's drift favours neither.
        for name in list(COMMANDS)[:: -1 if round_number % 2 else 1]:
            print(f"Round {round_number + 1} of {rounds}: {name}", file=sys.stderr)
            command = [*COMMANDS[name], setup.model, *QUIET, *setup.flags]
            with running(command, setup.bin_dir, setup.environment) as server:
                for workload in workloads:
                    runs[workload.name, name].append(_measure(server, workload, round_number))
    return _table(workloads, runs)


def _measure(server: Server, workload: Workload, seed: int) -> Measurement:
    warm_up = replace(
        workload, requests=workload.concurrency, max_tokens=min(8, workload.max_tokens)
    )
    uvloop.run(run_load(server.url, warm_up, None, seed=seed + 1000))
    cpu_before = _cpu_seconds(server.front)
    result = uvloop.run(run_load(server.url, workload, None, seed))
    cpu = _cpu_seconds(server.front) - cpu_before
    print(f"  {workload.name}: {result}", file=sys.stderr)
    made = {"token": result.completion_tokens, "vector": result.vectors}
    if sum(made.values()) != workload.requests * (workload.inputs or workload.max_tokens):
        raise ServerError(f"the run is void, as not every token or vector arrived: {result}")
    units = made.get(_unit(workload), workload.requests)
    memory = server.front.memory_info().rss / 2**20
    return Measurement(units / result.seconds, cpu / units * 1e6, memory)


def _unit(workload: Workload) -> str:
    return "token" if workload.stream else "vector" if workload.inputs else "request"


def _cpu_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system


def _table(workloads: list[Workload], runs: dict[tuple[str, str], list[Measurement]]) -> str:
    lines = [
        "| Workload | Server | Median rate | Range | Ratio | Front CPU | Front memory |",
        "|---|---|--:|--:|--:|--:|--:|",
    ]
    for workload in workloads:
        unit = _unit(workload)
        peer = statistics.median(run.rate for run in runs[workload.name, "vllm serve"])
        for name in COMMANDS:
            measured = runs[workload.name, name]
            rates = [run.rate for run in measured]
            rate = statistics.median(rates)
            cpu = statistics.median(run.front_cpu_us for run in measured)
            memory = statistics.median(run.front_mib for run in measured)
            lines.append(
                f"| {workload.name} | {name} | {rate:,.0f} {unit}s/s "
                f"| {min(rates):,.0f} to {max(rates):,.0f} | {rate / peer:.2f} "
                f"| {cpu:,.0f} µs/{unit} | {memory:,.0f} MiB |"
            )
    return "\n".join(lines)
