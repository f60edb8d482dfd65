"""Keeps a process running that has Ray place one model's workers.

It is a process of its own, as Ray's client is large, and ends its process if the cluster goes.
"""

import asyncio
import contextlib
import importlib.util
import logging
import os
import sys
from collections.abc import AsyncIterator

import msgspec

from gateway.pool.pool import Pool
from gateway.pool.worker_log import WorkerLog
from gateway.remote.keys import LinkKey
from gateway.settings import RaySettings
from shared.errors import StartError

RETRY_SECONDS = 5
STOP_SECONDS = 5
_RAY_SETTINGS = {
    # Under `uv run`, Ray would send the working directory to every node and install it there.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_DEDUP_LOGS": "0",  # it would drop lines that differ only in their request's id
}

log = logging.getLogger("headrace")


class Errand(msgspec.Struct, frozen=True):
    ray: RaySettings
    front: str
    key: LinkKey
    link_timeout: float
    model: str
    name: str
    log_level: str
    logs_json: bool  # for the front to read


class Setback(msgspec.Struct):
    replica: int | None  # none for all
    reason: str


def require_ray() -> None:
    if importlib.util.find_spec("ray") is None:
        raise StartError("--ray-address needs the `ray` extra")


async def keep_placed(errand: Errand, pool: Pool) -> None:
    """Until cancelled. What has never worked is a wrong setting, so then the pool gives up."""
    failed: set[int] = set()

    def note(setback: Setback) -> None:
        failed.update(range(errand.ray.replicas) if setback.replica is None else [setback.replica])
        log.error("Ray will try again in %d s: %s", RETRY_SECONDS, setback.reason)
        if len(failed) == errand.ray.replicas and not pool.first_ready.done():
            pool.give_up(setback.reason)

    while True:
        last = Setback(None, f"the connection to Ray at {errand.ray.address} has ended")
        async with _driver(errand) as lines:
            async for line in lines:
                if (setback := msgspec.json.decode(line, type=Setback)).replica is None:
                    last = setback
                else:
                    note(setback)
        note(last)
        await asyncio.sleep(RETRY_SECONDS)


@contextlib.asynccontextmanager
async def _driver(errand: Errand) -> AsyncIterator[asyncio.StreamReader]:
    output = WorkerLog() if errand.logs_json else None
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", "gateway.remote.ray_driver"),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        stderr=output.write_end if output else None,
        env=os.environ | _RAY_SETTINGS,
        start_new_session=True,  # or Ctrl-C would take the workers away before the drain
    )
    assert process.stdin
    assert process.stdout
    try:
        if output:
            output.follow(process.pid)
        process.stdin.write(msgspec.json.encode(errand) + b"\n")
        yield process.stdout
    finally:
        process.stdin.close()
        try:
            await asyncio.wait_for(process.wait(), STOP_SECONDS)
        except TimeoutError:
            process.kill()
