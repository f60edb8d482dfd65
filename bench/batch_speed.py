"""The same rows as a batch, from a client that keeps the engine full, and by `vllm run-batch`."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import uvloop

from bench.batch_client import BatchClient, write_rows
from bench.compare.servers import HEADRACE
from bench.compare.setup import Setup
from bench.errors import BenchError
from bench.load.run import run_load
from bench.load.script import write_script
from bench.load.target import Target
from bench.load.workloads import Workload
from bench.report.report import Table, amount
from bench.servers import STAY_LOCAL

PEER = "vllm run-batch"


def measure_batch_speed(setup: Setup, workload: Workload, rounds: int) -> Table:
    """Each run has a fresh engine and no warm-up, as the peer can have none."""
    ways = [("batch", _as_batch), ("client", _as_requests), (PEER, _by_peer)]
    bodies = [conversation.turns[0] for conversation in write_script(workload, setup.model, 0)]
    rates: dict[str, list[float]] = defaultdict(list)
    for number in range(rounds):
        turn = number % len(ways)
        for name, run in ways[turn:] + ways[:turn]:
            with tempfile.TemporaryDirectory() as folder:
                write_rows(Path(folder, "in.jsonl"), bodies)
                seconds, tokens = run(setup, workload, Path(folder))
            if tokens != sum(body["max_tokens"] for body in bodies):
                raise BenchError(f"the run is void, as {name} gave {tokens} tokens")
            rates[name].append(tokens / seconds)
            print(f"Round {number + 1}, {name}: {tokens / seconds:,.0f} tokens/s", file=sys.stderr)
    medians = {name: statistics.median(own) for name, own in rates.items()}
    rows = [
        {
            "Run as": name,
            "Tokens/s": amount(medians[name]),
            "Range": f"{amount(min(own))} to {amount(max(own))}",
            "Batch's ratio": f"{medians['batch'] / medians[name]:.2f}",
        }
        for name, own in rates.items()
    ]
    return Table("A batch and its peers", rows)


def _as_batch(setup: Setup, workload: Workload, folder: Path) -> tuple[float, int]:
    async def run(url: str) -> float:
        started = time.perf_counter()
        async with BatchClient(url) as client:
            await client.run(folder / "in.jsonl", folder / "out.jsonl")
        return time.perf_counter() - started

    with HEADRACE.start(setup, "--state-dir", str(folder)) as server:
        return uvloop.run(run(server.url)), _tokens_in(folder / "out.jsonl")


def _as_requests(setup: Setup, workload: Workload, folder: Path) -> tuple[float, int]:
    with HEADRACE.start(setup, "--state-dir", str(folder)) as server:
        result = run_load(Target(server.url), workload).main
    return result.seconds, result.completion_tokens


def _by_peer(setup: Setup, workload: Workload, folder: Path) -> tuple[float, int]:
    """From when it says that it reads its input, which is after loading, to its last write."""
    output, started, log = folder / "out.jsonl", None, []
    files = ["-i", str(folder / "in.jsonl"), "-o", str(output), "--disable-log-stats"]
    with subprocess.Popen(
        [setup.bin_dir / "vllm", "run-batch", "--model", setup.model, *files, *setup.flags],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env={"PYTHONUNBUFFERED": "1", **STAY_LOCAL, **setup.environment, **os.environ},
    ) as process:
        for line in process.stdout or ():
            log.append(line.decode(errors="replace"))
            if b"Reading batch from" in line:
                started = time.time()
    if started is None or not output.exists():
        raise BenchError(f"{PEER} failed:\n{''.join(log)}")
    return output.stat().st_mtime - started, _tokens_in(output)


def _tokens_in(results: Path) -> int:
    with results.open("rb") as file:
        bodies = [json.loads(line)["response"]["body"] for line in file]
    return sum(body["usage"]["completion_tokens"] for body in bodies if body)
