"""Runs `headrace batch` on tables of growing size, with the simulated engine as its own."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from bench.batch_scale import ANSWER_TOKENS, ENGINE
from bench.errors import BenchError
from bench.report.report import Table
from bench.servers import ROOT, SIMULATED
from bench.simulated import answer_to
from gateway.cli.batch.tables import table as tables
from gateway.cli.batch.tables.formats import input_format, output_format

POLL_SECONDS = 0.1
INSTRUCTION = "Classify this ticket: "


def measure_batch_table(kinds: list[str], sizes: list[int]) -> Table:
    return Table("Tables", [_measure(kind, size) for kind in kinds for size in sizes])


def _measure(kind: str, size: int) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(folder, f"in.{kind}"), Path(folder, f"out.{kind}")
        made = tables.Table(Path(), ["id", "customer", "text"], {}, lambda: _rows(size))
        rows = ((cells, list[str]()) for _, cells in made.rows())
        output_format(source).write(source, source.suffix, made, [], rows)
        started = time.perf_counter()
        memory = _run(source, output)
        seconds = time.perf_counter() - started
        written = input_format(output).read(tables.Source(output, frozenset())).rows()
        for (_, cells), (_, expected) in zip(written, _rows(size), strict=True):
            if cells[:4] != [*expected, answer_to(INSTRUCTION + expected[2], ANSWER_TOKENS)]:
                raise BenchError(f"the output has a wrong row: {cells}")
        return {
            "Format": kind,
            "Rows": f"{size:,}",
            "File": f"{source.stat().st_size / 1e6:,.0f} MB",
            "Time": f"{seconds:,.0f} s",
            "Memory outside the engine": f"{memory / 2**20:.0f} MiB",
        }


def _rows(size: int) -> Iterator[tuple[int, tables.Cells]]:
    for number in range(size):
        text = f"Order {number * 7919 % 10**9:09} came late, and I was charged for it twice."
        yield number, [f"{number:07}", f"Customer {number % 5000}", text]


def _run(source: Path, output: Path) -> int:
    """Gives the peak memory of the command's own process, which has the front too."""
    command = [str(Path(sys.executable).with_name("headrace")), "batch", str(source)]
    command += ["-o", str(output), "--prompt", INSTRUCTION + "{{ text }}"]
    command += ["--max-tokens", str(ANSWER_TOKENS), "--engine", SIMULATED, *ENGINE]
    peak = 0
    with subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(ROOT)}) as process:
        while process.poll() is None:
            for line in Path(f"/proc/{process.pid}/status").read_text().splitlines():
                if line.startswith("VmHWM:"):
                    peak = int(line.split()[1]) * 1024
            time.sleep(POLL_SECONDS)
    if process.returncode:
        raise BenchError(f"the command ended with status {process.returncode}")
    return peak
