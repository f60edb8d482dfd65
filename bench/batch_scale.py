"""Runs batches of growing size on the simulated engine, with chats beside them."""

import asyncio
import json
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import uvloop

from bench.batch_client import ROUTE, BatchClient, write_rows
from bench.errors import BenchError
from bench.report.report import Table
from bench.servers import ServerProcess, running_simulated
from bench.simulated import answer_to

# An engine so quick that the front and the disk set the pace.
ENGINE = ["--max-num-seqs", "256", "--step-seconds", "0.001", "--prefill-tokens-per-second", "1e9"]
ANSWER_TOKENS = 4
SECONDS_BETWEEN_CHATS = 0.02
PHASES = ["idle", "upload", "validating", "in_progress", "download", "cancelling"]


def measure_batch_scale(sizes: list[int]) -> Table:
    return Table("Batches beside chats", list(map(_measure, sizes)), labels=0)


def _measure(size: int) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        requests, results = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
        write_rows(requests, (_body(number) for number in range(size)))
        with running_simulated([*ENGINE, "--state-dir", folder]) as server:
            seconds, memory, chats = uvloop.run(_run(server, requests, results))
        if sorted(_numbers_of_right_answers(results)) != list(range(size)):
            raise BenchError("not every row has exactly one result, with the right text")
        return {
            "Rows": f"{size:,}",
            "File": f"{requests.stat().st_size / 1e6:,.0f} MB",
            "Time a row": f"{seconds / size * 1e6:.0f} µs",
            "Front, at most": f"{memory / 2**20:.0f} MiB",
            **{phase: _median_and_longest(chats[phase]) for phase in PHASES},
        }


async def _run(
    server: ServerProcess, requests: Path, results: Path
) -> tuple[float, int, dict[str, list[float]]]:
    chats: dict[str, list[float]] = defaultdict(list)
    memory = 0

    async def chat() -> None:
        nonlocal memory
        while True:
            phase, sent = client.phase, time.perf_counter()
            async with client.session.post(ROUTE, json=_body(0) | {"max_tokens": 1}) as response:
                await response.read()
            chats[phase].append(time.perf_counter() - sent)
            memory = max(memory, server.front.memory_info().rss)
            await asyncio.sleep(SECONDS_BETWEEN_CHATS)

    async with BatchClient(server.url) as client, asyncio.TaskGroup() as group:
        chatting = group.create_task(chat())
        await asyncio.sleep(1)
        started = time.perf_counter()
        file_id = await client.run(requests, results)
        seconds = time.perf_counter() - started
        # The most that ending a batch can cost: a line for every row.
        await client.start_and_cancel(file_id)
        chatting.cancel()
    return seconds, memory, chats


def _prompt(number: int) -> str:
    return f"Say in one word what review number {number:09} thinks of the mill."


def _body(number: int) -> dict[str, object]:
    messages = [{"role": "user", "content": _prompt(number)}]
    return {"model": "simulated", "messages": messages, "max_tokens": ANSWER_TOKENS}


def _numbers_of_right_answers(results: Path) -> Iterator[int]:
    """A wrong one comes as -1."""
    with results.open("rb") as file:
        for result in map(json.loads, file):
            number = int(result["custom_id"].removeprefix("row-"))
            text = result["response"]["body"]["choices"][0]["message"]["content"]
            yield number if text == answer_to(_prompt(number), ANSWER_TOKENS) else -1


def _median_and_longest(seconds: list[float]) -> str:
    if not seconds:
        return ""
    return f"{statistics.median(seconds) * 1000:.0f}, {max(seconds) * 1000:.0f}"
