"""Measures what streams notice when one of two replicas is killed."""

import asyncio
import itertools
import statistics
import time
from typing import NamedTuple

import aiohttp
import uvloop

from bench.compare.servers import HEADRACE
from bench.compare.setup import Setup
from bench.errors import BenchError
from bench.servers import ServerProcess

PROMPT_TOKENS = 100
EVENTS_BEFORE = 30
ANSWER_TOKENS = 100


class _Round(NamedTuple):
    pause: float  # the longest gap in any stream
    prefill: float  # until the last stream's first token, at the start
    gap: float  # the median


def measure_failover(setup: Setup, streams: int, rounds: int) -> str:
    measured = []
    with HEADRACE.start(setup, "--replicas", "2") as server:
        for number in range(rounds):
            server.wait_until_whole(2, most_spares=2)
            server.wait_until_quiet()
            measured.append(uvloop.run(_round(server, streams, number)))
    pauses, prefills, gaps = ([1000 * s for s in column] for column in zip(*measured, strict=True))
    return (
        f"Pause: median {statistics.median(pauses):,.0f} ms, longest {max(pauses):,.0f} ms. "
        f"First token: {statistics.median(prefills):,.0f} ms. "
        f"Between tokens: {statistics.median(gaps):,.0f} ms."
    )


async def _round(server: ServerProcess, streams: int, number: int) -> _Round:
    arrivals: list[list[float]] = [[] for _ in range(streams)]
    victim = min(server.serving_workers, key=lambda worker: worker.create_time())
    killed_at = 0.0

    async def stream(session: aiohttp.ClientSession, index: int) -> None:
        nonlocal killed_at
        # Prompts differ from the first token, so that no prefix cache shortens the resume.
        prompt = [65 + number % 26, 65 + index % 26, *[97] * (PROMPT_TOKENS - 2)]
        options = {"max_tokens": ANSWER_TOKENS, "ignore_eos": True, "return_token_ids": True}
        body = {"prompt": prompt, "stream": True, **options}
        async with session.post("/v1/completions", json=body) as response:
            while event := await response.content.readuntil(b"\n\n"):
                last = event
                arrivals[index].append(time.monotonic())
                if not killed_at and min(map(len, arrivals)) >= EVENTS_BEFORE:
                    victim.kill()
                    killed_at = time.monotonic()
        if b"[DONE]" not in last:
            raise BenchError(f"a stream did not survive: {last!r}")

    started = time.monotonic()
    async with aiohttp.ClientSession(server.url, raise_for_status=True) as session:
        await asyncio.gather(*(stream(session, index) for index in range(streams)))
    if not killed_at or any(times[-1] < killed_at for times in arrivals):
        raise BenchError("the round is void, as a stream ended before the kill")
    steps = [pair for times in arrivals for pair in itertools.pairwise(times)]
    return _Round(
        pause=max(end - start for start, end in steps if end > killed_at),
        prefill=max(times[0] for times in arrivals) - started,
        gap=statistics.median(end - start for start, end in steps),
    )
