"""Times a server that has thousands of keys and a year of usage, with streams beside the work."""

import asyncio
import contextlib
import itertools
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

import aiohttp
import uvloop

from bench.errors import BenchError
from bench.report.report import Table
from bench.servers import ServerProcess, running_simulated
from gateway.keys.store import KeyStore
from gateway.supervisor.state_folder import USAGE
from gateway.telemetry.usage import DAY, HOUR, Counts, Labels
from gateway.usage.table import UsageTable

ENGINE = ["--step-seconds", "0.01", "--max-num-seqs", "64"]
BUSY_KEYS = 100  # that have a row for every hour
STREAMS = 32
CHECK_ROUNDS = 10
REPEATS = 5
REPORT = "/v1/organization/usage/completions"

_SHORT = {"prompt": "Hello", "max_tokens": 1}
_STREAM = {"prompt": "Hello", "max_tokens": 500, "stream": True}


def measure_key_scale(keys: int, days: int) -> list[Table]:
    with tempfile.TemporaryDirectory() as one, tempfile.TemporaryDirectory() as many:
        [only], secrets = _add_keys(Path(one), 1), _add_keys(Path(many), keys)
        _add_usage(Path(many), days)
        with (
            running_simulated([*ENGINE, "--state-dir", one]) as small,
            running_simulated([*ENGINE, "--state-dir", many]) as large,
        ):
            checks = uvloop.run(_time_checks({small: [only], large: secrets}))
            return [checks, uvloop.run(_time_admin_work(large, secrets, min(days, 30)))]


def _add_keys(folder: Path, count: int) -> list[str]:
    """The first is an admin's. All have a budget and a rate limit, which are never reached."""
    limits = {"tokens_per_month": 10**15, "requests_per_minute": 10**9}
    with contextlib.closing(KeyStore(folder)) as store:
        return [store.add({"name": f"team-{n}", "admin": not n, **limits})[1] for n in range(count)]


def _add_usage(folder: Path, days: int) -> None:
    with contextlib.closing(KeyStore(folder)) as store:
        keys = store.all()[:BUSY_KEYS]
    labels = [Labels(key.owner, key.name, "past", "completions", False, False) for key in keys]
    (path := folder / USAGE).parent.mkdir()
    today, counts = int(time.time()) // DAY * DAY, Counts(60, 90_000, 30_000, 12_000)
    with contextlib.closing(UsageTable(path, (days + 2) * DAY)) as table:
        for day in range(today - days * DAY, today, DAY):
            rows = itertools.product(range(day, day + DAY, HOUR), labels)
            table.commit(dict.fromkeys(rows, counts), time.time())


async def _time_checks(secrets_of: dict[ServerProcess, list[str]]) -> Table:
    """The servers take turns. On each, every request has the next of its keys."""
    count, seconds = max(map(len, secrets_of.values())), defaultdict(list)
    async with aiohttp.ClientSession(raise_for_status=True) as session:
        for _, (server, secrets) in itertools.product(range(CHECK_ROUNDS), secrets_of.items()):
            front = server.front
            before = sum(front.cpu_times()[:2])
            for secret in itertools.islice(itertools.cycle(secrets), count):
                async with session.get(f"{server.url}/v1/models", headers=_as(secret)) as reply:
                    await reply.read()
            seconds[server].append((sum(front.cpu_times()[:2]) - before) / count)
    rows = [
        {
            "Keys": f"{len(secrets_of[server]):,}",
            "Front's CPU per request": f"{statistics.median(each) * 1e6:.0f} µs "
            f"({min(each) * 1e6:.0f}-{max(each) * 1e6:.0f})",
            "Front's memory": f"{server.front.memory_info().rss / 2**20:.0f} MiB",
        }
        for server, each in seconds.items()
    ]
    return Table("Checking a key, on GET /v1/models", rows)


async def _time_admin_work(server: ServerProcess, secrets: list[str], days: int) -> Table:
    longest_gap, rows = 0.0, []

    async def stream(secret: str) -> None:
        nonlocal longest_gap
        while True:
            async with session.post("/v1/completions", json=_STREAM, headers=_as(secret)) as reply:
                last = None
                async for _ in reply.content.iter_any():
                    now = time.perf_counter()
                    longest_gap, last = max(longest_gap, now - (last or now)), now

    async def call(method: str, path: str, secret: str = secrets[0], body: object = None) -> bytes:
        async with session.request(method, path, headers=_as(secret), json=body) as reply:
            return await reply.read()

    async def use(share: list[str]) -> None:
        for secret in share:
            await call("POST", "/v1/completions", secret, _SHORT)

    async def month() -> None:
        results = (await call("GET", f"{by_key}&limit={days}")).count(b'"model":"past"')
        if results != days * min(BUSY_KEYS, len(secrets)):
            raise BenchError(f"the month's report has {results} results")

    start = int(time.time()) // DAY * DAY - days * DAY
    by_key = f"{REPORT}?start_time={start}&group_by=api_key_id,model"
    work: dict[str, Callable[[], Awaitable[object]]] = {
        "Nothing": partial(asyncio.sleep, 1),
        f"{days} days of usage, by day, key and model": month,
        "7 days of usage, by hour, key and model": partial(
            call, "GET", f"{by_key}&bucket_width=1h&limit=168"
        ),
        "Change a key": partial(call, "PATCH", "/admin/keys/team-0", body={"weight": 1}),
        "List the keys": partial(call, "GET", "/admin/keys"),
        "/metrics, for all keys": partial(call, "GET", "/metrics"),
        "/status, for all keys": partial(call, "GET", "/status"),
        "Reload": partial(call, "POST", "/admin/reload"),
    }
    async with aiohttp.ClientSession(server.url, raise_for_status=True) as session:
        await asyncio.gather(*(use(secrets[n::STREAMS]) for n in range(STREAMS)))
        async with asyncio.TaskGroup() as group:
            streams = [group.create_task(stream(secret)) for secret in secrets[-STREAMS:]]
            await asyncio.sleep(1)
            for name, do in work.items():
                longest_gap, seconds = 0.0, []
                for _ in range(REPEATS):
                    started = time.perf_counter()
                    await do()
                    seconds.append(time.perf_counter() - started)
                    await asyncio.sleep(0.2)
                longest = "" if name == "Nothing" else f"{max(seconds) * 1000:,.0f} ms"
                gap = f"{longest_gap * 1000:.0f} ms"
                rows.append({"Work": name, "Longest time": longest, "Longest gap in a stream": gap})
            for task in streams:
                task.cancel()
    return Table(f"Beside {len(streams)} streams, at 10 ms a step", rows)


def _as(secret: str) -> dict[str, str]:
    return {"x-api-key": secret}
