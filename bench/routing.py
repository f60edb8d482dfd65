"""Counts the prefix cache's hits in chats of many turns, under each way of routing."""

import asyncio
import random
from collections import Counter

import aiohttp
import uvloop

from bench.load.script import WORDS
from bench.report.report import Table
from bench.servers import running_simulated

REPLICAS = 4
CLIENTS = 48
CONVERSATIONS_EACH = 2
TURNS = 6
SYSTEM_PROMPT = "You are a helpful assistant. Answer briefly, and say so when you do not know. " * 2
# With the first, the replicas can hold the open conversations only if each is held about once.
CACHE_TOKENS = (32_768, 1_000_000)


def measure_routing() -> Table:
    rows = []
    for tokens in CACHE_TOKENS:
        by_load, by_prefix = (_hit_rate(way, tokens) for way in ("least-loaded", "prefix"))
        rows.append(
            {
                "Each replica's cache": f"{tokens:,} tokens",
                "Least loaded": f"{by_load:.0%}",
                "By prefix": f"{by_prefix:.0%}",
                "Ratio": f"{by_prefix / by_load:.1f}",
            }
        )
    return Table("Prompt tokens found in the cache", rows)


def _hit_rate(routing: str, cache_tokens: int) -> float:
    flags = ["--routing", routing, "--replicas", str(REPLICAS), "--cache-tokens", str(cache_tokens)]
    with running_simulated(flags) as server:
        server.wait_until_whole(REPLICAS)
        usage = uvloop.run(_converse(server.url))
    return usage["cached"] / usage["prompt"]


async def _converse(url: str) -> Counter[str]:
    usage: Counter[str] = Counter()

    async def client(session: aiohttp.ClientSession, draw: random.Random) -> None:
        for _ in range(CONVERSATIONS_EACH):
            messages = [{"role": "system", "content": SYSTEM_PROMPT}]
            for _ in range(TURNS):
                await asyncio.sleep(draw.uniform(0, 0.5))
                question = " ".join(draw.choices(WORDS, k=draw.randint(30, 90)))
                messages.append({"role": "user", "content": question})
                body = {"messages": messages, "max_tokens": draw.randint(20, 100)}
                async with session.post("/v1/chat/completions", json=body) as response:
                    reply = await response.json()
                messages.append(reply["choices"][0]["message"])
                usage["prompt"] += reply["usage"]["prompt_tokens"]
                usage["cached"] += reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    async with aiohttp.ClientSession(url, raise_for_status=True) as session:
        await asyncio.gather(*(client(session, random.Random(seed)) for seed in range(CLIENTS)))
    return usage
