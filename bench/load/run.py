"""One run: shares a workload out among client processes, and collects what they saw."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from typing import Any

import uvloop
from tqdm import tqdm

from bench.errors import BenchError
from bench.load.client import Board, Outcome, Part, join_board, run_client
from bench.load.script import ScriptedChat, write_script
from bench.load.summary import NO_GOAL, Goal, LoadRun, summarize
from bench.load.target import Target
from bench.load.workloads import Workload, chats_beside

LOOK_SECONDS = 0.25


def run_load(
    target: Target,
    workload: Workload,
    seed: int = 0,
    processes: int = 1,
    goal: Goal = NO_GOAL,
    look: Callable[[], object] = bool,
) -> LoadRun:
    """`look` is called at intervals while the run lasts."""
    model = target.model or uvloop.run(target.first_model())
    script = write_script(workload, model, seed)
    shares = [[part] for part in _share_out(workload, script, processes)]
    if workload.chats_beside:
        chats = chats_beside(workload)
        shares[0].append(Part(chats.name, write_script(chats, model, seed), None, 0, True))
    outcomes = _run_clients(target, shares, workload.name, len(script), look)
    return summarize(workload, model, seed, outcomes, goal)


def _share_out(workload: Workload, script: list[ScriptedChat], processes: int) -> list[Part]:
    """Each process gets work in proportion to its clients, so that all end together."""
    clients = min(workload.concurrency or processes, len(script))
    processes = min(processes, clients)
    return [
        Part(
            workload.name,
            [one for place, one in enumerate(script) if place % clients % processes == number],
            workload.concurrency and len(range(number, clients, processes)),
            workload.think_seconds,
        )
        for number in range(processes)
    ]


def _run_clients(
    target: Target, shares: list[list[Part]], label: str, total: int, look: Callable[[], object]
) -> list[Outcome]:
    context = multiprocessing.get_context("spawn")
    finished: Any = context.RawArray("q", len(shares))
    board = Board(context.Barrier(len(shares)), finished, total)
    others = set(multiprocessing.active_children())
    with (
        ProcessPoolExecutor(len(shares), context, join_board, (board,)) as pool,
        tqdm(desc=label, total=total, unit="", leave=False, disable=None) as bar,
    ):
        clients = [pool.submit(run_client, n, target, parts) for n, parts in enumerate(shares)]
        try:
            while True:
                done, running = wait(clients, LOOK_SECONDS, FIRST_EXCEPTION)
                look()
                bar.update(sum(finished) - bar.n)
                outcomes = [client.result() for client in done]
                if not running:
                    return outcomes
        except BrokenProcessPool:
            raise BenchError("a client process was killed, perhaps for want of memory") from None
        except BaseException:
            for process in set(multiprocessing.active_children()) - others:
                process.kill()  # or leaving the pool would wait for the whole run
            raise
