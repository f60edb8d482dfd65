"""The same rows as a batch, from a client that keeps the engine full, and by `vllm run-batch`."""

import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import uvloop

from bench.batch_client import BatchClient, write_rows
from bench.compare.servers import HEADRACE
from bench.compare.setup import Setup
from bench.errors import BenchError
from bench.load.run import run_load
from bench.load.script import WORDS, write_script
from bench.load.target import Target
from bench.load.workloads import Workload
from bench.report.report import Table, amount
from bench.servers import STAY_LOCAL

PEER = "vllm run-batch"
QUESTION_WORDS = 12

# Its name, and what gives the seconds that it took and the tokens that it made.
_Way = tuple[str, Callable[[Setup, Path], tuple[float, int]]]


def measure_batch_speed(setup: Setup, workload: Workload, rounds: int) -> Table:
    bodies = [conversation.turns[0] for conversation in write_script(workload, setup.model, 0)]
    client = ("client", partial(_as_requests, workload))
    return _compare(setup, bodies, [("batch", _as_batch), client, (PEER, _by_peer)], rounds)


def measure_batch_order(
    setup: Setup, documents: int, questions: int, words: int, max_tokens: int, rounds: int
) -> Table:
    """Each row is a document and then a question about it. The rows are shuffled."""
    dice = random.Random(0)
    texts = [" ".join(dice.choices(WORDS, k=words)) for _ in range(documents)]
    asked = [" ".join(dice.choices(WORDS, k=QUESTION_WORDS)) for _ in range(questions)]
    options = {"model": setup.model, "max_tokens": max_tokens, "ignore_eos": True}
    bodies = [
        {"messages": [{"role": "user", "content": f"{text}\n\n{question}?"}], **options}
        for text in texts
        for question in asked
    ]
    dice.shuffle(bodies)
    return _compare(setup, bodies, [("batch", _as_batch), (PEER, _by_peer)], rounds)


def _compare(setup: Setup, bodies: list[dict[str, Any]], ways: list[_Way], rounds: int) -> Table:
    """Each run has a fresh engine and no warm-up, as the peer can have none."""
    rates: dict[str, list[float]] = defaultdict(list)
    for number in range(rounds):
        turn = number % len(ways)
        for name, run in ways[turn:] + ways[:turn]:
            with tempfile.TemporaryDirectory() as folder:
                write_rows(Path(folder, "in.jsonl"), bodies)
                seconds, tokens = run(setup, Path(folder))
            if tokens != sum(body["max_tokens"] for body in bodies):
                raise BenchError(f"the run is void, as {name} gave {tokens} tokens")
            rates[name].append(tokens / seconds)
            print(f"Round {number + 1}, {name}: {seconds:,.1f} s", file=sys.stderr)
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


def _as_batch(setup: Setup, folder: Path) -> tuple[float, int]:
    async def run(url: str) -> float:
        started = time.perf_counter()
        async with BatchClient(url) as client:
            await client.run(folder / "in.jsonl", folder / "out.jsonl")
        return time.perf_counter() - started

    with HEADRACE.start(setup, "--state-dir", str(folder)) as server:
        seconds = uvloop.run(run(server.url))
    usages = _usages_in(folder / "out.jsonl")
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    read = sum(usage["prompt_tokens"] for usage in usages)
    print(
        f"Of the batch's {read:,} prompt tokens, {cached / read:.1%} were cached", file=sys.stderr
    )
    return seconds, _tokens_in(usages)


def _as_requests(workload: Workload, setup: Setup, folder: Path) -> tuple[float, int]:
    with HEADRACE.start(setup, "--state-dir", str(folder)) as server:
        result = run_load(Target(server.url), workload).main
    return result.seconds, result.completion_tokens


def _by_peer(setup: Setup, folder: Path) -> tuple[float, int]:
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
    return output.stat().st_mtime - started, _tokens_in(_usages_in(output))


def _usages_in(results: Path) -> list[Any]:
    with results.open("rb") as file:
        bodies = [json.loads(line)["response"]["body"] for line in file]
    return [body["usage"] for body in bodies if body]


def _tokens_in(usages: list[Any]) -> int:
    return sum(usage["completion_tokens"] for usage in usages)
