"""One client process: holds its part of the conversations, each at its time."""

import asyncio
import contextlib
import gc
import resource
import time
from collections.abc import Iterator, MutableSequence
from dataclasses import dataclass, field
from multiprocessing.synchronize import Barrier

import aiohttp
import uvloop
from msgspec.json import encode

from bench.load.exchange import Record, exchange
from bench.load.script import ScriptedChat
from bench.load.target import Target

LOOK_SECONDS = 0.05


@dataclass
class Part:
    """One process's share of one workload."""

    group: str
    script: list[ScriptedChat]
    concurrency: int | None
    think_seconds: float
    is_beside: bool = False  # it lasts only as long as the rest


@dataclass
class Board:
    """What the processes share."""

    ready: Barrier
    finished: MutableSequence[int]  # conversations, by process
    total: int


@dataclass
class Outcome:
    started: float = 0
    records: list[Record] = field(default_factory=list)
    cpu_share: float = 0
    delays: list[float] = field(default_factory=list)  # how late the event loop's timers were


_board: Board


def join_board(board: Board) -> None:
    """Shared memory can reach a process only as it starts."""
    global _board
    _board = board


def run_client(number: int, target: Target, parts: list[Part]) -> Outcome:
    with contextlib.suppress(ValueError, OSError):  # each open request is an open file
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2
        )
    gc.freeze()  # a collection that walked the script would show as the server's latency
    gc.set_threshold(50_000)
    _board.ready.wait()
    return uvloop.run(_run(number, target, parts))


async def _run(number: int, target: Target, parts: list[Part]) -> Outcome:
    async with target.session() as session:
        outcome, cpu = Outcome(time.monotonic()), time.process_time()
        watcher = asyncio.create_task(_note_delays(outcome.delays))
        await asyncio.gather(*(_Driver(number, target, session, p, outcome).run() for p in parts))
        watcher.cancel()
        outcome.cpu_share = (time.process_time() - cpu) / (time.monotonic() - outcome.started)
        return outcome


async def _note_delays(delays: list[float]) -> None:
    while True:
        due = time.monotonic() + LOOK_SECONDS
        await asyncio.sleep(LOOK_SECONDS)
        delays.append(time.monotonic() - due)


@dataclass
class _Driver:
    number: int
    target: Target
    session: aiohttp.ClientSession
    part: Part
    outcome: Outcome

    async def run(self) -> None:
        script = iter(self.part.script)
        async with asyncio.TaskGroup() as tasks:
            # Whoever comes when all are busy waits here, and that counts as latency.
            for _ in range(min(self.part.concurrency or 0, len(self.part.script))):
                tasks.create_task(self._hold_in_turn(script))
            for conversation in script if self.part.concurrency is None else ():
                if (planned := await self._wait_for(conversation)) is None:
                    break
                tasks.create_task(self._hold(conversation, planned))

    async def _hold_in_turn(self, script: Iterator[ScriptedChat]) -> None:
        for conversation in script:
            if (planned := await self._wait_for(conversation)) is None:
                break
            await self._hold(conversation, planned)

    async def _wait_for(self, conversation: ScriptedChat) -> float | None:
        """Its planned time, or None if it is no longer wanted."""
        if conversation.start is None:
            return time.monotonic()
        planned = self.outcome.started + conversation.start
        while not (self.part.is_beside and sum(_board.finished) == _board.total):
            if (left := planned - time.monotonic()) <= 0:
                return planned
            await asyncio.sleep(min(left, LOOK_SECONDS) if self.part.is_beside else left)
        return None

    async def _hold(self, conversation: ScriptedChat, planned: float) -> None:
        url, history = self.target.url_of(conversation.path), list[object]()
        for number, body in enumerate(conversation.turns, 1):
            if history:
                body = {**body, "messages": history + body["messages"]}
            self.outcome.records.append(record := Record(self.part.group, planned))
            answer = await exchange(self.session, url, encode(body), record)
            if record.error or number == len(conversation.turns):
                break
            history = [*body["messages"], {"role": "assistant", "content": answer}]
            planned = record.ended + self.part.think_seconds
            await asyncio.sleep(self.part.think_seconds)
        _board.finished[self.number] += not self.part.is_beside
