"""Keeps a process running that has Ray place one model's workers.

It is a process of its own, as Ray's client is large, and ends its process if the cluster goes.
"""

import asyncio
import contextlib
import importlib.util
import sys
from collections.abc import AsyncIterator, Callable

import msgspec

from gateway import log
from gateway.supervisor.child_log import ChildLog
from gateway.supervisor.process import child_environment
from gateway.workers.keys import LinkKey
from shared.errors import StartError

RETRY_SECONDS = 5
STOP_SECONDS = 5
_RAY_SETTINGS = {
    # Under `uv run`, Ray would send the working directory to every node and install it there.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_DEDUP_LOGS": "0",  # it would drop lines that differ only in their request's id
}


class RayLaunchSpec(msgspec.Struct, frozen=True):
    address: str
    replicas: int
    resources: dict[str, float] | None  # of each replica
    front: str
    key: LinkKey
    link_timeout: float
    model: str
    name: str
    log_level: str
    logs_json: bool  # for the supervisor to read


class LaunchFailure(msgspec.Struct):
    replica: int | None  # none for all
    reason: str


def require_ray() -> None:
    if importlib.util.find_spec("ray") is None:
        raise StartError("--ray-address needs the `ray` extra")


async def keep_placed(
    spec: RayLaunchSpec, secret_variables: frozenset[str], give_up: Callable[[str], None]
) -> None:
    """Until cancelled. `give_up` is told of each failure once every replica has had one."""
    failed: set[int] = set()

    def note(failure: LaunchFailure) -> None:
        failed.update(range(spec.replicas) if failure.replica is None else [failure.replica])
        log.error("Ray will try again in %d s: %s", RETRY_SECONDS, failure.reason)
        if len(failed) == spec.replicas:
            give_up(failure.reason)

    while True:
        last = LaunchFailure(None, f"the connection to Ray at {spec.address} has ended")
        async with _driver(spec, secret_variables) as lines:
            async for line in lines:
                if (failure := msgspec.json.decode(line, type=LaunchFailure)).replica is None:
                    last = failure
                else:
                    note(failure)
        note(last)
        await asyncio.sleep(RETRY_SECONDS)


@contextlib.asynccontextmanager
async def _driver(
    spec: RayLaunchSpec, secret_variables: frozenset[str]
) -> AsyncIterator[asyncio.StreamReader]:
    output = ChildLog() if spec.logs_json else None
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", "gateway.supervisor.ray_driver"),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        stderr=output.write_end if output else None,
        env=child_environment(secret_variables) | _RAY_SETTINGS,
        start_new_session=True,  # or Ctrl-C would take the workers away before the drain
    )
    assert process.stdin
    assert process.stdout
    try:
        if output:
            output.follow(process.pid)
        process.stdin.write(msgspec.json.encode(spec) + b"\n")
        yield process.stdout
    finally:
        process.stdin.close()
        try:
            await asyncio.wait_for(process.wait(), STOP_SECONDS)
        except TimeoutError:
            process.kill()
