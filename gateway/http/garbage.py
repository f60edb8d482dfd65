"""Runs the front's garbage collector by the clock."""

import asyncio
import gc
import time

from shared.settings import GC_THRESHOLD

SHORTEST_WAIT_SECONDS = 2.0
MAX_SHARE_OF_TIME = 0.002


async def collect_garbage() -> None:
    """Each closed connection leaves cycles, and Python counts their objects but not their bytes."""
    gc.freeze()
    gc.set_threshold(GC_THRESHOLD)
    took = 0.0
    while True:
        await asyncio.sleep(max(SHORTEST_WAIT_SECONDS, took / MAX_SHARE_OF_TIME))
        started = time.thread_time()
        gc.collect()
        took = time.thread_time() - started
