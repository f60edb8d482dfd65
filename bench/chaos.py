"""Sends requests through seeded faults, and checks that no client is the worse for them."""

import asyncio
import contextlib
import math
import random
import signal
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import aiohttp
import httpx
import psutil
import uvloop

from bench.checked_request import STALE_SECONDS, CheckedRequest
from bench.servers import ServerProcess, running_simulated

FORGETFUL = "bench.simulated:ForgetfulEngine"
FAULTS = ("front kill", "reload", "worker kill", "worker freeze", "restart", "disconnect")
# After these, some work is counted whose `usage` no client gets, or some that one got is lost.
_UNSETTLING = {"front kill", "disconnect"}
REPLICAS = 2
CLIENTS = 64
SERVER_FLAGS = [
    *("--replicas", str(REPLICAS), "--max-num-seqs", "24", "--step-seconds", "0.004"),
    *("--stall-timeout", "1"),
]
# Python's allocator keeps some of what a burst has used.
MEMORY_SLACK_MIB = 5


class Footprint(NamedTuple):
    mib: float
    descriptors: int
    processes: int

    @classmethod
    def at_rest(cls, server: ServerProcess, replicas: int = REPLICAS) -> Self:
        server.wait_until_whole(replicas)
        time.sleep(1)  # for the new workers' sockets to connect
        own, family = (server.root, server.front), server.root.children(recursive=True)
        memory = sum(process.memory_info().rss for process in own)
        return cls(memory / 2**20, sum(process.num_fds() for process in own), len(family))

    def __str__(self) -> str:
        return f"{self.mib:.1f} MiB, {self.descriptors} descriptors, {self.processes} processes"


@dataclass
class Findings:
    requests: int = 0
    tokens: int = 0
    resent: int = 0
    seconds: float = 0.0
    faults: Counter[str] = field(default_factory=Counter)
    problems: Counter[str] = field(default_factory=Counter)
    told: Counter[str] = field(default_factory=Counter)  # the sum of the clients' `usage`
    ledger: Counter[str] = field(default_factory=Counter)
    footprints: list[Footprint] = field(default_factory=list)

    def __str__(self) -> str:
        return (
            f"{self.requests:,} requests and {self.tokens:,} tokens checked in {self.seconds:.0f} s"
            f"\nFaults: {_listed(self.faults)}"
            f"\nSent again after a front kill, as they had no record: {self.resent:,}"
            f"\nUsage that clients got: {_listed(self.told)}"
            f"\nUsage in the ledger:    {_listed(self.ledger)}"
            f"\nSupervisor and front at rest, before: {self.footprints[0]}"
            f"\nSupervisor and front at rest, after:  {self.footprints[1]}"
            f"\nProblems: {_listed(self.problems) or 'none'}"
        )


def run_chaos(
    engine: str, requests: int, faults: int, seed: int, kinds: Sequence[str] = FAULTS
) -> Findings:
    began = int(time.time())
    with running_simulated(SERVER_FLAGS, engine) as server:
        # Without faults, so that the memory that the load itself needs is in the baseline.
        warm_up = uvloop.run(_Storm(server, ~seed).run(min(requests, 1000), []))
        before = Footprint.at_rest(server)
        strikes = [kinds[number % len(kinds)] for number in range(faults)]
        findings = uvloop.run(_Storm(server, seed).run(requests, strikes))
        after = Footprint.at_rest(server)
        findings.ledger = _read_ledger(server, began, list(warm_up.told)) - warm_up.told
    findings.footprints = [before, after]
    findings.problems += warm_up.problems
    findings.problems += Counter(
        {
            "MiB leaked": int(after.mib - before.mib) * (after.mib > before.mib + MEMORY_SLACK_MIB),
            "wrong ledger": _UNSETTLING.isdisjoint(kinds) and findings.ledger != findings.told,
            "descriptors leaked": after.descriptors - before.descriptors,
            "processes leaked": after.processes - before.processes,
        }
    )
    return findings


def _read_ledger(server: ServerProcess, since: int, names: list[str]) -> Counter[str]:
    url = f"{server.url}/v1/organization/usage/completions?start_time={since}"
    buckets = httpx.get(url, trust_env=False).raise_for_status().json()["data"]
    results = [result for bucket in buckets for result in bucket["results"]]
    return Counter({name: sum(result[name] for result in results) for name in names})


class _Storm:
    def __init__(self, server: ServerProcess, seed: int) -> None:
        self._server = server
        self._seed = seed
        self._chance = random.Random(seed)
        self._open: dict[int, CheckedRequest] = {}
        self._findings = Findings()
        self._front_killed_at = -math.inf

    async def run(self, requests: int, kinds: list[str]) -> Findings:
        faults = len(kinds)
        self._chance.shuffle(kinds)
        # Each fault strikes as a certain request starts, so it always meets work in flight.
        first = min(CLIENTS, requests // 2)
        places = (first + (requests - first) * number // faults for number in range(faults))
        due: dict[int, list[str]] = {}
        for place, kind in zip(places, kinds, strict=True):
            due.setdefault(place, []).append(kind)
        numbers = iter(range(requests))

        async def client(session: aiohttp.ClientSession) -> None:
            for number in numbers:
                for kind in due.get(number, ()):
                    await self._strike(kind, session)
                await self._request(session, number)

        started = time.monotonic()
        connector = aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(self._server.url, connector=connector) as session:
            await asyncio.gather(*(client(session) for _ in range(CLIENTS)))
        self._findings.seconds = time.monotonic() - started
        return self._findings

    async def _request(self, session: aiohttp.ClientSession, number: int) -> None:
        self._open[number] = request = CheckedRequest(number, self._seed, self._front_died_since)
        if problem := await request.run(session):
            self._findings.problems[problem] += 1
        del self._open[number]
        self._findings.requests += 1
        self._findings.tokens += request.tokens
        self._findings.resent += request.was_sent_again
        self._findings.told.update(request.usage)

    def _front_died_since(self, moment: float) -> bool:
        return self._front_killed_at >= moment

    async def _kill_front(self, session: aiohttp.ClientSession) -> None:
        """The one that serves. Another fault may kill it first."""
        while True:
            with contextlib.suppress(aiohttp.ClientError, psutil.NoSuchProcess):
                async with session.get("/status", raise_for_status=True) as reply:
                    front = psutil.Process((await reply.json())["front"]["pid"])
                if front.status() != psutil.STATUS_ZOMBIE:
                    self._front_killed_at = time.monotonic()
                    return front.kill()

    async def _reload(self, session: aiohttp.ClientSession) -> None:
        began, is_done = time.monotonic(), False
        with contextlib.suppress(aiohttp.ClientError):
            async with session.post("/admin/reload") as reply:
                is_done = reply.ok
        if not (is_done or self._front_died_since(began - STALE_SECONDS)):
            self._findings.problems["failed reloads"] += 1

    async def _strike(self, kind: str, session: aiohttp.ClientSession) -> None:
        if kind == "front kill":
            await self._kill_front(session)
        elif kind == "reload":
            await self._reload(session)
        elif kind == "restart":
            self._server.root.send_signal(signal.SIGHUP)
        elif kind == "disconnect":
            for request in list(self._open.values())[::2]:
                request.disconnect()
        else:
            number, draw = (
                signal.SIGKILL if kind == "worker kill" else signal.SIGSTOP,
                self._chance.random(),
            )
            while not self._signal_a_worker(number, draw):  # noqa: ASYNC110
                await asyncio.sleep(0.01)
        self._findings.faults[kind] += 1

    def _signal_a_worker(self, number: signal.Signals, draw: float) -> bool:
        """Any that is alive, even one that is still loading."""
        dead = (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE)
        with contextlib.suppress(psutil.NoSuchProcess):
            if workers := [w for w in self._server.workers if w.status() not in dead]:
                workers[int(draw * len(workers))].send_signal(number)
                return True
        return False


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{count} {name}" for name, count in sorted(counts.items()))
