"""Offers ten times what the engine can do, and checks what becomes of each request."""

import asyncio
import statistics
import time
from collections import Counter
from dataclasses import dataclass, field

import aiohttp
import uvloop

from bench.servers import ServerProcess, running_simulated
from bench.simulated import answer_to

SLOTS, STEP_SECONDS, ANSWER_TOKENS = 16, 0.01, 32
CAPACITY = SLOTS / (STEP_SECONDS * ANSWER_TOKENS)  # requests a second, were prompts free
QUEUE = 200


@dataclass
class OverloadFindings:
    whole: int = 0
    refusal_seconds: list[float] = field(default_factory=list)
    mib: list[float] = field(default_factory=list)  # the front's, each second
    problems: Counter[str] = field(default_factory=Counter)

    def __str__(self) -> str:
        refusals = [1000 * seconds for seconds in self.refusal_seconds]
        quarters = [self.mib[len(self.mib) * part // 4 - 1] for part in (1, 2, 3, 4)]
        return (
            f"{self.whole:,} requests were accepted and finished. {len(refusals):,} got a 429, "
            f"in a median of {statistics.median(refusals):.1f} ms and at most {max(refusals):.0f}"
            " ms.\n"
            f"Front memory after each quarter: {', '.join(f'{m:.1f}' for m in quarters)} MiB\n"
            f"Problems: {dict(self.problems) or 'none'}"
        )


def measure_overload(seconds: int) -> OverloadFindings:
    flags = ["--max-num-seqs", str(SLOTS), "--step-seconds", str(STEP_SECONDS)]
    with running_simulated([*flags, "--max-num-queued-reqs", str(QUEUE)]) as server:
        return uvloop.run(_offer(server, seconds))


async def _offer(server: ServerProcess, seconds: int) -> OverloadFindings:
    findings, rate = OverloadFindings(), int(10 * CAPACITY)
    connector = aiohttp.TCPConnector(limit=0)
    async with (
        aiohttp.ClientSession(server.url, connector=connector) as session,
        asyncio.TaskGroup() as group,
    ):
        started = time.perf_counter()
        for number in range(seconds * rate):
            due = started + number / rate
            await asyncio.sleep(due - time.perf_counter())
            group.create_task(_request(session, f"Request {number}", due, findings))
            if (number + 1) % rate == 0:
                findings.mib.append(server.front.memory_info().rss / 2**20)
    return findings


async def _request(
    session: aiohttp.ClientSession, prompt: str, due: float, findings: OverloadFindings
) -> None:
    body = {"prompt": prompt, "max_tokens": ANSWER_TOKENS}
    async with session.post("/v1/completions", json=body) as response:
        reply = await response.json()
    if response.status == 429 and "retry-after" in response.headers:
        findings.refusal_seconds.append(max(0, time.perf_counter() - due))
    elif response.status != 200:
        findings.problems[f"HTTP {response.status}"] += 1
    elif reply["choices"][0]["text"] != answer_to(prompt, ANSWER_TOKENS):
        findings.problems["wrong tokens"] += 1
    else:
        findings.whole += 1
