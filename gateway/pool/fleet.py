"""Runs the pools of all models, on one machine's devices."""

import asyncio
import os
from collections import defaultdict

from gateway.pool.devices import share_out
from gateway.pool.pool import Pool


async def run_pools(pools: list[Pool]) -> str:
    """Serve until cancelled. If no model has a replica left, return the reason."""
    trouble: asyncio.Queue[str] = asyncio.Queue()
    locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    def on_down() -> None:
        if all(failures := [pool.failure or "" for pool in pools]):
            trouble.put_nowait("; ".join(failures))

    async def run(pool: Pool, place: int) -> None:
        trouble.put_nowait(await pool.run(shares[place], locks, on_down))

    wants = [(pool.settings.replicas, pool.settings.gpus) for pool in pools]
    shares = await asyncio.to_thread(share_out, wants, os.environ)
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(run(pool, place)) for place, pool in enumerate(pools)]
        reason = await trouble.get()
        for task in tasks:
            task.cancel()
    return reason
