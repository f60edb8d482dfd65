"""Two equal keys offer load at ten to one, to an engine that cannot keep up with either."""

import asyncio
import random
from typing import Any

import aiohttp
import uvloop

from bench.errors import BenchError
from bench.servers import running_simulated

SLOTS = 16
CLIENTS = {"heavy": 200, "light": 20}
SAMPLE_SECONDS = 2


def measure_fairness(samples: int) -> str:
    flags = ["--max-num-seqs", str(SLOTS), "--step-seconds", "0.002", "--api-key", *CLIENTS]
    with running_simulated(flags) as server:
        served = uvloop.run(_offer(server.url, samples))
    heavy, light = (sum(counts) for counts in served.values())
    if not all(count for counts in served.values() for count in counts):
        raise BenchError("the run is void, as a key was not served at all for a time")
    worst = max(max(pair) / min(pair) for pair in zip(*served.values(), strict=True))
    return (
        f"Tokens served in {samples * SAMPLE_SECONDS} s: {heavy:,} to the key with "
        f"{CLIENTS['heavy']} clients, and {light:,} to the key with {CLIENTS['light']}. "
        f"They differ by {max(heavy, light) / min(heavy, light) - 1:.1%}, and by at most "
        f"{worst - 1:.1%} in any {SAMPLE_SECONDS} s."
    )


async def _offer(url: str, samples: int) -> dict[str, list[int]]:
    """Tokens are counted by the clients, from `usage`."""
    served = {key: [0] for key in CLIENTS}
    lengths = random.Random(0)

    async def client(session: aiohttp.ClientSession, key: str) -> None:
        while True:
            # The heavy key's requests are also the longer, so taking turns would not be fair.
            size = lengths.randint(8, 64 if key == "heavy" else 32)
            body: dict[str, Any] = {"prompt": "a" * size, "max_tokens": size}
            async with session.post("/v1/completions", json=body, headers={"x-api-key": key}) as r:
                served[key][-1] += (await r.json())["usage"]["total_tokens"]

    connector = aiohttp.TCPConnector(limit=0)
    async with (
        aiohttp.ClientSession(url, connector=connector, raise_for_status=True) as session,
        asyncio.TaskGroup() as group,
    ):
        keys = [key for key, count in CLIENTS.items() for _ in range(count)]
        clients = [group.create_task(client(session, key)) for key in keys]
        for _ in range(samples + 1):
            await asyncio.sleep(SAMPLE_SECONDS)
            for counts in served.values():
                counts.append(0)
        for task in clients:
            task.cancel()
    return {key: counts[1:-1] for key, counts in served.items()}  # the first is a warm-up
