"""Runs one model's replicas, and connects their workers to its queue."""

import asyncio
import contextlib
import itertools
import logging
import os
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial

from gateway import log
from gateway.scheduler.replica import ReplicaState
from gateway.supervisor.devices import Devices, assign_devices
from gateway.supervisor.process import child_environment
from gateway.supervisor.replica import ReplicaSupervisor
from gateway.supervisor.worker import Worker
from gateway.workers.protocols import Node, PoolSettings, ReplicaHandle, WorkerListener
from gateway.workers.reader import ReportReader
from shared.capabilities import Capabilities
from shared.errors import ErrorCode, Failure, StartError
from shared.settings import WorkerSettings
from shared.wire import Report

TICK_SECONDS = 0.1
MAX_REPLICAS = 512

NO_ENGINE = Failure(ErrorCode.ENGINE_LOST, "The engine stopped, and cannot be started again.")


class Pool:
    def __init__(
        self,
        settings: PoolSettings,
        reports_to: WorkerListener,
        model: str | None,
        first_worker: int = 0,
    ) -> None:
        """`model` is its name in the log, where there are several."""
        self.supervisors: list[ReplicaSupervisor] = []
        self.nodes: list[Node] = []
        self.settings = settings
        self.first_ready: asyncio.Future[Capabilities] = asyncio.Future()
        self.failure: str | None = None  # while every replica has given up
        self._reports_to = reports_to
        self._model = model
        self._workers: dict[int, Worker] = {}
        self._worker_ids = itertools.count(first_worker)
        self._failed: set[ReplicaSupervisor] = set()
        self._on_down: Callable[[], object] = bool
        self._trouble: asyncio.Queue[str] = asyncio.Queue()
        self._restart_wanted = asyncio.Event()
        self._next_restart: asyncio.Future[str | None] = asyncio.Future()

    @property
    def handles(self) -> list[ReplicaHandle]:
        remote = [handle for node in self.nodes for handle in node.handles]
        return sorted([*self.supervisors, *remote], key=lambda handle: handle.number)

    @property
    def can_restart(self) -> bool:
        return (self.first_ready.done() or bool(self.failure)) and not self._reports_to.is_closing

    async def run(
        self,
        assigned: list[Devices],
        locks: Mapping[str, asyncio.Lock],
        on_down: Callable[[], None],
    ) -> str:
        """Serve until cancelled, or return why the front cannot go on. `locks` are by GPUs."""
        self._on_down = on_down
        async with contextlib.AsyncExitStack() as stack:
            reader = ReportReader(self._on_report, self._on_reader_error)
            stack.callback(reader.close)
            stack.push_async_callback(self._stop_workers)
            self._supervise(assigned, locks, reader)
            group = await stack.enter_async_context(asyncio.TaskGroup())
            works = [self._tick, self._restart_on_request, *(s.run for s in self.supervisors)]
            for work in works:
                stack.callback(group.create_task(work()).cancel)
            return await self._trouble.get()

    def restart(self) -> asyncio.Future[str | None]:
        """Replace every worker, after any restart in progress. The result is why it failed."""
        self._restart_wanted.set()
        return self._next_restart

    def new_worker_id(self) -> int:
        return next(self._worker_ids)

    def free_numbers(self, count: int) -> list[int]:
        """For a node's replicas. They are used again, as they label metrics."""
        taken = {handle.number for handle in self.handles}
        free = [n for n in range(self.settings.replicas, MAX_REPLICAS) if n not in taken]
        if not 0 < count <= len(free):
            raise StartError(f"a model may have up to {MAX_REPLICAS} replicas")
        return free[:count]

    def review(self) -> None:
        """Call when a replica has come, gone or changed."""
        failed = {supervisor for supervisor in self.supervisors if supervisor.failure}
        newly_failed, self._failed = failed - self._failed, failed
        self._reports_to.expect_replicas(
            left := sum(handle.state is not ReplicaState.FAILED for handle in self.handles)
        )
        if left:
            self.failure = None
        for supervisor in newly_failed:
            if left or self._model:
                log.error("Replica %s has given up: %s", supervisor.name, supervisor.failure)
            if not left:
                self.give_up(str(supervisor.failure))
        if self._reports_to.capabilities and not self.first_ready.done():
            self.first_ready.set_result(self._reports_to.capabilities)

    def give_up(self, reason: str) -> None:
        self.failure = reason
        self._reports_to.end_all(NO_ENGINE)
        self._on_down()

    def _supervise(
        self, assigned: list[Devices], locks: Mapping[str, asyncio.Lock], reader: ReportReader
    ) -> None:
        for number, devices in enumerate(assigned):
            loading = locks[devices.gpus] if devices.gpus else asyncio.Lock()
            new_worker = partial(self._new_worker, devices, reader)
            supervisor = ReplicaSupervisor(number, self._model, new_worker, loading, self.review)
            self.supervisors.append(supervisor)
        self.review()

    def _new_worker(self, devices: Devices, reader: ReportReader) -> Worker:
        settings = WorkerSettings(
            self.new_worker_id(),
            self.settings.engine,
            "",  # the worker makes its own folder
            logging.getLevelName(log.getEffectiveLevel()),
            self.settings.stall_timeout,
            logs_json=self.settings.gathers_logs,
        )
        environment = child_environment(self.settings.secret_variables) | devices.environment
        worker = Worker(settings, environment, reader, self._reports_to, self.settings.is_spread)
        self._workers[worker.id] = worker
        worker.life.add_done_callback(lambda _: self._workers.pop(worker.id))
        return worker

    async def _stop_workers(self) -> None:
        await asyncio.gather(*(w.retire(finish_jobs=False) for w in self._workers.values()))

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            self._reports_to.tick(TICK_SECONDS)

    async def _restart_on_request(self) -> None:
        while await self._restart_wanted.wait():
            self._restart_wanted.clear()
            outcome, self._next_restart = self._next_restart, asyncio.Future()
            try:
                outcome.set_result(await self._replace_workers())
            except asyncio.CancelledError:
                for pending in (outcome, self._next_restart):
                    pending.set_result("the server is shutting down")
                raise

    async def _replace_workers(self) -> str | None:
        log.info("Replacing the workers, one at a time")
        # Replicas that are down come first, so that the last good worker goes last.
        own = sorted(self.supervisors, key=lambda s: s.state is ReplicaState.READY)
        turns = [(f"replica {supervisor.name}", supervisor.replace) for supervisor in own]
        for name, replace in [*turns, *((node.name, node.replace) for node in self.nodes)]:
            try:
                await replace()
            except StartError as error:
                log.error("The restart stops at %s: %s", name, error)
                return f"{name} did not start: {error}"
        log.info("Every worker has been replaced")
        return None

    def _on_report(self, report: Report) -> None:
        if worker := self._workers.get(report.worker):
            worker.on_report(report)

    def _on_reader_error(self, error: Exception) -> None:
        self._trouble.put_nowait(f"cannot read from the workers: {error}")


async def run_pools(pools: list[Pool]) -> str:
    """Serve until cancelled. If no model has a replica left, return the reason."""
    trouble: asyncio.Queue[str] = asyncio.Queue()
    locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    def on_down() -> None:
        if all(failures := [pool.failure or "" for pool in pools]):
            trouble.put_nowait("; ".join(failures))

    async def run(pool: Pool, place: int) -> None:
        trouble.put_nowait(await pool.run(assigned[place], locks, on_down))

    wants = [(pool.settings.replicas, pool.settings.gpus) for pool in pools]
    assigned = await asyncio.to_thread(assign_devices, wants, os.environ)
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(run(pool, place)) for place, pool in enumerate(pools)]
        reason = await trouble.get()
        for task in tasks:
            task.cancel()
    return reason
