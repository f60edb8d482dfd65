"""Runs one model's replicas, and connects their workers to its queue."""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import Callable, Mapping
from functools import partial

from gateway.pool.devices import Devices
from gateway.pool.employer import Employer
from gateway.pool.reader import Reader
from gateway.pool.seats import Guest, Seat
from gateway.pool.supervisor import Supervisor
from gateway.pool.worker import Worker
from gateway.settings import PoolSettings
from shared.capabilities import Capabilities
from shared.errors import ErrorCode, Failure, StartError
from shared.settings import WorkerSettings
from shared.wire import Report

log = logging.getLogger("headrace")

TICK_SECONDS = 0.1
MAX_SEATS = 512

NO_ENGINE = Failure(ErrorCode.ENGINE_LOST, "The engine stopped, and cannot be started again.")


class Pool:
    def __init__(
        self, settings: PoolSettings, employer: Employer, model: str | None, first_worker: int = 0
    ) -> None:
        """`model` is its name in the log, where there are several."""
        self.supervisors: list[Supervisor] = []
        self.guests: list[Guest] = []
        self.settings = settings
        self.first_ready: asyncio.Future[Capabilities] = asyncio.Future()
        self.failure: str | None = None  # while every replica has given up
        self._employer = employer
        self._model = model
        self._workers: dict[int, Worker] = {}
        self._worker_ids = itertools.count(first_worker)
        self._failed: set[Supervisor] = set()
        self._on_down: Callable[[], object] = bool
        self._trouble: asyncio.Queue[str] = asyncio.Queue()
        self._restart_wanted = asyncio.Event()
        self._next_restart: asyncio.Future[str | None] = asyncio.Future()

    @property
    def seats(self) -> list[Seat]:
        remote = [seat for guest in self.guests for seat in guest.seats]
        return sorted([*self.supervisors, *remote], key=lambda seat: seat.number)

    @property
    def can_restart(self) -> bool:
        return (self.first_ready.done() or bool(self.failure)) and not self._employer.is_closing

    async def run(
        self, shares: list[Devices], locks: Mapping[str, asyncio.Lock], on_down: Callable[[], None]
    ) -> str:
        """Serve until cancelled, or return why the front cannot go on. `locks` are by GPUs."""
        self._on_down = on_down
        async with contextlib.AsyncExitStack() as stack:
            reader = Reader(self._on_report, self._on_reader_error)
            stack.callback(reader.close)
            stack.push_async_callback(self._stop_workers)
            self._supervise(shares, locks, reader)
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
        """For a guest's seats. They are used again, as they label metrics."""
        taken = {seat.number for seat in self.seats}
        free = [n for n in range(self.settings.replicas, MAX_SEATS) if n not in taken]
        if not 0 < count <= len(free):
            raise StartError(f"a model may have up to {MAX_SEATS} replicas")
        return free[:count]

    def review(self) -> None:
        """Call when a seat has come, gone or changed."""
        failed = {supervisor for supervisor in self.supervisors if supervisor.failure}
        newly_failed, self._failed = failed - self._failed, failed
        self._employer.expect_replicas(left := sum(seat.state != "failed" for seat in self.seats))
        if left:
            self.failure = None
        for supervisor in newly_failed:
            if left or self._model:
                log.error("Replica %s has given up: %s", supervisor.name, supervisor.failure)
            if not left:
                self.give_up(str(supervisor.failure))
        if self._employer.capabilities and not self.first_ready.done():
            self.first_ready.set_result(self._employer.capabilities)

    def give_up(self, reason: str) -> None:
        self.failure = reason
        self._employer.end_all(NO_ENGINE)
        self._on_down()

    def _supervise(
        self, shares: list[Devices], locks: Mapping[str, asyncio.Lock], reader: Reader
    ) -> None:
        for number, share in enumerate(shares):
            loading = locks[share.gpus] if share.gpus else asyncio.Lock()
            new_worker = partial(self._new_worker, share, reader)
            supervisor = Supervisor(number, self._model, new_worker, loading, self.review)
            self.supervisors.append(supervisor)
        self.review()

    def _new_worker(self, share: Devices, reader: Reader) -> Worker:
        settings = WorkerSettings(
            self.new_worker_id(),
            self.settings.engine,
            "",  # the worker makes its own folder
            logging.getLevelName(log.getEffectiveLevel()),
            self.settings.stall_timeout,
            logs_json=self.settings.gathers_logs,
        )
        worker = Worker(
            settings, share.environment, reader, self._employer, self.settings.is_spread
        )
        self._workers[worker.id] = worker
        worker.life.add_done_callback(lambda _: self._workers.pop(worker.id))
        return worker

    async def _stop_workers(self) -> None:
        await asyncio.gather(*(w.retire(finish_jobs=False) for w in self._workers.values()))

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            self._employer.tick(TICK_SECONDS)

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
        own = sorted(self.supervisors, key=lambda s: s.state == "ready")
        turns = [(f"replica {supervisor.name}", supervisor.replace) for supervisor in own]
        for name, replace in [*turns, *((guest.name, guest.replace) for guest in self.guests)]:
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
