"""Times chats beside bulk work, on Headrace and on `vllm serve`."""

import asyncio
import itertools
import random
import statistics
import sys
import time
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import aiohttp
import uvloop

from bench.compare import COMMANDS, QUIET, Setup
from bench.servers import ServerError, running
from bench.workloads import WORDS

IDLE_CHATS = 15
CHAT_WORDS = 10
CHAT_TOKENS = 16
SECONDS_BETWEEN_CHATS = 4


@dataclass(frozen=True)
class Scenario:
    name: str
    requests: int
    prompt_words: int
    max_tokens: int
    flags: tuple[str, ...] = ()


SCENARIOS = {
    scenario.name: scenario
    for scenario in (
        Scenario("prompts", requests=200, prompt_words=400, max_tokens=16),
        Scenario("answers", 64, prompt_words=10, max_tokens=256, flags=("--max-num-seqs", "32")),
    )
}


class _Chat(NamedTuple):
    first_token: float
    gaps: list[float]


class _Round(NamedTuple):
    idle: list[_Chat]
    beside: list[_Chat]
    bulk_seconds_alone: float
    bulk_seconds_beside: float


def measure_mixed(setup: Setup, scenarios: list[Scenario], rounds: int) -> str:
    runs: dict[tuple[Scenario, str], list[_Round]] = defaultdict(list)
    for scenario, number in itertools.product(scenarios, range(rounds)):
        for name in list(COMMANDS)[:: -1 if number % 2 else 1]:
            command = [*COMMANDS[name], setup.model, *QUIET, *scenario.flags, *setup.flags]
            with running(command, setup.bin_dir, setup.environment) as server:
                result = uvloop.run(_round(server.url, scenario, number))
            runs[scenario, name].append(result)
            print(_row(scenario, name, [result], [result]), file=sys.stderr)
    head = (
        "| Bulk work | Server | First token, idle | Beside bulk | Slowest | Gap, idle "
        "| Beside bulk | Longest | Bulk alone | Beside chats |\n|---|---|" + "--:|" * 8
    )
    rows = [_row(*key, own, runs[key[0], "vllm serve"]) for key, own in runs.items()]
    return "\n".join([head, *rows])


async def _round(url: str, scenario: Scenario, seed: int) -> _Round:
    async with aiohttp.ClientSession(
        url,
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(),
        raise_for_status=True,
    ) as session:
        client = _Client(session, seed)
        await client.bulk(replace(scenario, requests=8, max_tokens=8))  # to warm up
        alone = await client.bulk(scenario)
        idle = [await client.chat() for _ in range(IDLE_CHATS)]
        bulk, chats = asyncio.create_task(client.bulk(scenario)), []
        # Chats come by the clock, however long the earlier ones take.
        while not (await asyncio.wait([bulk], timeout=SECONDS_BETWEEN_CHATS))[0]:
            chats.append(asyncio.create_task(client.chat()))
        if not chats:
            raise ServerError("the run is void, as the bulk work ended before a chat was due")
        return _Round(idle, await asyncio.gather(*chats), alone, bulk.result())


class _Client:
    def __init__(self, session: aiohttp.ClientSession, seed: int) -> None:
        self._session = session
        self._random = random.Random(seed)

    async def bulk(self, scenario: Scenario) -> float:
        """The seconds that all of it takes."""

        async def request() -> None:
            body = self._body(scenario.prompt_words, scenario.max_tokens, service_tier="flex")
            async with self._session.post("/v1/chat/completions", json=body) as response:
                if (await response.json())["usage"]["completion_tokens"] != scenario.max_tokens:
                    raise ServerError("the run is void, as an answer was cut short")

        started = time.perf_counter()
        await asyncio.gather(*(request() for _ in range(scenario.requests)))
        return time.perf_counter() - started

    async def chat(self) -> _Chat:
        body = self._body(CHAT_WORDS, CHAT_TOKENS, stream=True, return_token_ids=True)
        times = [time.perf_counter()]
        async with self._session.post("/v1/chat/completions", json=body) as response:
            async for line in response.content:
                if b'"token_ids":[' in line:  # so not the opening event, which has only the role
                    times.append(time.perf_counter())
        first_token, *gaps = [end - start for start, end in itertools.pairwise(times)]
        return _Chat(first_token, gaps)

    def _body(self, words: int, max_tokens: int, **options: Any) -> dict[str, Any]:
        """The words are drawn afresh, so that a prefix cache has only the template."""
        message = {"role": "user", "content": " ".join(self._random.choices(WORDS, k=words))}
        fixed = {"max_tokens": max_tokens, "ignore_eos": True, "temperature": 0}
        return {"messages": [message], **fixed, **options}


def _row(scenario: Scenario, server: str, own: list[_Round], peer: list[_Round]) -> str:
    idle, beside = [c for r in own for c in r.idle], [c for r in own for c in r.beside]
    first_idle, first = ([chat.first_token for chat in chats] for chats in (idle, beside))
    gaps_idle, gaps = ([gap for chat in chats for gap in chat.gaps] for chats in (idle, beside))
    median = statistics.median

    def bulk(field: str) -> str:
        seconds, peers = (median(getattr(r, field) for r in rounds) for rounds in (own, peer))
        return f"{seconds:.1f} s" + ("" if own == peer else f" ({peers / seconds:.2f}×)")

    cells = [
        *(scenario.name, server, _time(median(first_idle))),
        f"{_time(median(first))} ({median(first) / median(first_idle):,.1f}×)",
        *map(_time, (max(first), median(gaps_idle), median(gaps), max(gaps))),
        *(bulk("bulk_seconds_alone"), bulk("bulk_seconds_beside")),
    ]
    return f"| {' | '.join(cells)} |"


def _time(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:.1f} s"
