"""Runs the replicas, and connects their workers to the dispatcher."""

import asyncio
import contextlib
import itertools
import logging
import os
import tempfile
from collections.abc import Callable
from functools import partial

from gateway.pool.devices import Share, share_out
from gateway.pool.reader import Reader
from gateway.pool.supervisor import Supervisor
from gateway.pool.worker import Worker
from gateway.queue.dispatcher import Dispatcher
from gateway.settings import PoolSettings
from shared.capabilities import Capabilities
from shared.errors import StartError
from shared.settings import WorkerSettings, report_address
from shared.wire import Report

log = logging.getLogger("headrace")

TICK_SECONDS = 0.1
# A Unix socket's whole path must fit in about 100 bytes.
MAX_TEMP_DIR_BYTES = 60


class Pool:
    def __init__(
        self,
        settings: PoolSettings,
        dispatcher: Dispatcher,
        on_first_ready: Callable[[Capabilities], None],
    ) -> None:
        self.supervisors: list[Supervisor] = []
        self._settings = settings
        self._dispatcher = dispatcher
        self._on_first_ready: Callable[[Capabilities], None] | None = on_first_ready
        self._workers: dict[int, Worker] = {}
        self._worker_ids = itertools.count()
        self._failed: set[Supervisor] = set()
        self._trouble: asyncio.Queue[str] = asyncio.Queue()
        self._restart_wanted = asyncio.Event()
        self._next_restart: asyncio.Future[str | None] = asyncio.Future()

    async def run(self) -> str:
        """Serve until cancelled. If no replica is left, return the reason."""
        async with contextlib.AsyncExitStack() as stack:
            socket_dir = stack.enter_context(_private_folder())
            reader = Reader(report_address(socket_dir), self._on_report, self._on_reader_error)
            stack.callback(reader.close)
            stack.push_async_callback(self._stop_workers)
            shares = await asyncio.to_thread(share_out, self._settings.replicas, os.environ)
            self._supervise(shares, socket_dir)
            self._on_change()
            group = await stack.enter_async_context(asyncio.TaskGroup())
            works = [self._tick, self._restart_on_request, *(s.run for s in self.supervisors)]
            for work in works:
                stack.callback(group.create_task(work()).cancel)
            return await self._trouble.get()

    def restart(self) -> asyncio.Future[str | None]:
        """Replace every worker, after any restart in progress. The result is why it failed."""
        self._restart_wanted.set()
        return self._next_restart

    def _supervise(self, shares: list[Share], socket_dir: str) -> None:
        locks: dict[str | int, asyncio.Lock] = {}
        for number, share in enumerate(shares):
            loading = locks.setdefault(share.gpus or number, asyncio.Lock())
            new_worker = partial(self._new_worker, share, socket_dir)
            self.supervisors.append(Supervisor(number, new_worker, loading, self._on_change))

    def _new_worker(self, share: Share, socket_dir: str) -> Worker:
        settings = WorkerSettings(
            next(self._worker_ids),
            self._settings.engine,
            socket_dir,
            logging.getLevelName(log.getEffectiveLevel()),
            self._settings.stall_timeout,
        )
        worker = Worker(settings, share.environment, self._dispatcher)
        self._workers[worker.id] = worker
        worker.life.add_done_callback(lambda _: self._workers.pop(worker.id))
        return worker

    async def _stop_workers(self) -> None:
        await asyncio.gather(*(w.retire(finish_jobs=False) for w in self._workers.values()))

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            self._dispatcher.tick(TICK_SECONDS)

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
        for supervisor in sorted(self.supervisors, key=lambda s: s.state == "ready"):
            try:
                await supervisor.replace()
            except StartError as error:
                log.error("The restart stops at replica %d: %s", supervisor.number, error)
                return f"replica {supervisor.number} did not start: {error}"
        log.info("Every worker has been replaced")
        return None

    def _on_change(self) -> None:
        failed = {supervisor for supervisor in self.supervisors if supervisor.failure}
        self._dispatcher.expect_replicas(len(self.supervisors) - len(failed))
        for supervisor in failed - self._failed:
            if len(failed) == len(self.supervisors):
                self._trouble.put_nowait(str(supervisor.failure))
            else:
                log.error("Replica %d has given up: %s", supervisor.number, supervisor.failure)
        self._failed = failed
        if self._on_first_ready and self._dispatcher.capabilities:
            self._on_first_ready(self._dispatcher.capabilities)
            self._on_first_ready = None

    def _on_report(self, report: Report) -> None:
        if worker := self._workers.get(report.worker):
            worker.on_report(report)

    def _on_reader_error(self, error: Exception) -> None:
        self._trouble.put_nowait(f"cannot read from the workers: {error}")


def _private_folder() -> tempfile.TemporaryDirectory[str]:
    """Only its owner can enter it, so no other user can reach the sockets in it."""
    parent = None if len(tempfile.gettempdirb()) <= MAX_TEMP_DIR_BYTES else "/tmp"
    return tempfile.TemporaryDirectory(prefix="headrace-", dir=parent)
