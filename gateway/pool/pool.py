"""Runs one model's replicas, and connects their workers to its dispatcher."""

import asyncio
import contextlib
import itertools
import logging
import tempfile
from collections.abc import Callable, Mapping
from functools import partial

from gateway.pool.devices import Share
from gateway.pool.reader import Reader
from gateway.pool.supervisor import Supervisor
from gateway.pool.worker import Worker
from gateway.queue.dispatcher import Dispatcher
from gateway.settings import PoolSettings
from shared.capabilities import Capabilities
from shared.errors import ErrorCode, Failure, StartError
from shared.settings import WorkerSettings, report_address
from shared.wire import Report

log = logging.getLogger("headrace")

TICK_SECONDS = 0.1
# A Unix socket's whole path must fit in about 100 bytes.
MAX_TEMP_DIR_BYTES = 60

NO_ENGINE = Failure(ErrorCode.ENGINE_LOST, "The engine stopped, and cannot be started again.")


class Pool:
    def __init__(self, settings: PoolSettings, dispatcher: Dispatcher, model: str | None) -> None:
        """`model` is its name in the log, where there are several."""
        self.supervisors: list[Supervisor] = []
        self.settings = settings
        self.first_ready: asyncio.Future[Capabilities] = asyncio.Future()
        self.failure: str | None = None  # while every replica has given up
        self._dispatcher = dispatcher
        self._model = model
        self._workers: dict[int, Worker] = {}
        self._worker_ids = itertools.count()
        self._failed: set[Supervisor] = set()
        self._trouble: asyncio.Queue[str] = asyncio.Queue()
        self._restart_wanted = asyncio.Event()
        self._next_restart: asyncio.Future[str | None] = asyncio.Future()

    @property
    def can_restart(self) -> bool:
        return (self.first_ready.done() or bool(self.failure)) and not self._dispatcher.is_closing

    async def run(
        self, shares: list[Share], locks: Mapping[str, asyncio.Lock], on_down: Callable[[], None]
    ) -> str:
        """Serve until cancelled, or return why the front cannot go on. `locks` are by GPUs."""
        async with contextlib.AsyncExitStack() as stack:
            socket_dir = stack.enter_context(_private_folder())
            reader = Reader(report_address(socket_dir), self._on_report, self._on_reader_error)
            stack.callback(reader.close)
            stack.push_async_callback(self._stop_workers)
            self._supervise(shares, locks, socket_dir, partial(self._on_change, on_down))
            group = await stack.enter_async_context(asyncio.TaskGroup())
            works = [self._tick, self._restart_on_request, *(s.run for s in self.supervisors)]
            for work in works:
                stack.callback(group.create_task(work()).cancel)
            return await self._trouble.get()

    def restart(self) -> asyncio.Future[str | None]:
        """Replace every worker, after any restart in progress. The result is why it failed."""
        self._restart_wanted.set()
        return self._next_restart

    def _supervise(
        self,
        shares: list[Share],
        locks: Mapping[str, asyncio.Lock],
        socket_dir: str,
        on_change: Callable[[], None],
    ) -> None:
        for number, share in enumerate(shares):
            loading = locks[share.gpus] if share.gpus else asyncio.Lock()
            new_worker = partial(self._new_worker, share, socket_dir)
            self.supervisors.append(Supervisor(number, self._model, new_worker, loading, on_change))
        on_change()

    def _new_worker(self, share: Share, socket_dir: str) -> Worker:
        settings = WorkerSettings(
            next(self._worker_ids),
            self.settings.engine,
            socket_dir,
            logging.getLevelName(log.getEffectiveLevel()),
            self.settings.stall_timeout,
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
                log.error("The restart stops at replica %s: %s", supervisor.name, error)
                return f"replica {supervisor.name} did not start: {error}"
        log.info("Every worker has been replaced")
        return None

    def _on_change(self, on_down: Callable[[], None]) -> None:
        failed = {supervisor for supervisor in self.supervisors if supervisor.failure}
        newly_failed, self._failed = failed - self._failed, failed
        self._dispatcher.expect_replicas(left := len(self.supervisors) - len(failed))
        if left:
            self.failure = None
        for supervisor in newly_failed:
            if left or self._model:
                log.error("Replica %s has given up: %s", supervisor.name, supervisor.failure)
            if not left:
                self.failure = supervisor.failure
                self._dispatcher.end_all(NO_ENGINE)
                on_down()
        if self._dispatcher.capabilities and not self.first_ready.done():
            self.first_ready.set_result(self._dispatcher.capabilities)

    def _on_report(self, report: Report) -> None:
        if worker := self._workers.get(report.worker):
            worker.on_report(report)

    def _on_reader_error(self, error: Exception) -> None:
        self._trouble.put_nowait(f"cannot read from the workers: {error}")


def _private_folder() -> tempfile.TemporaryDirectory[str]:
    """Only its owner can enter it, so no other user can reach the sockets in it."""
    parent = None if len(tempfile.gettempdirb()) <= MAX_TEMP_DIR_BYTES else "/tmp"
    return tempfile.TemporaryDirectory(prefix="headrace-", dir=parent)
