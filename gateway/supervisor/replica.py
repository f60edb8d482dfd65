"""Keeps one replica supplied with a worker."""

import asyncio
from pathlib import Path

from gateway import log
from gateway.scheduler.crashes import Death
from gateway.scheduler.replica import ReplicaState
from gateway.supervisor.backoff import Backoff
from gateway.supervisor.devices import Devices
from gateway.supervisor.machine import Machine
from gateway.supervisor.worker import Worker
from gateway.workers.status import ReplicaStatus, SessionEnd, SessionUse, WorkerSpec
from shared.control import BUILT_IN_ENGINES, OpenSession
from shared.errors import StartError

# A status goes out after each death, so only the latest are ever asked about.
REMEMBERED_DEATHS = 8


class ReplicaSupervisor:
    def __init__(self, label: str, spec: WorkerSpec, devices: Devices, machine: Machine) -> None:
        """`label` is its number, with its model where there are several."""
        self.label = label
        self.spec = spec
        self.devices = devices
        self.failure: str | None = None  # once it has given up
        self.is_on_standby = False  # from when it begins to unload until it has loaded again
        self.is_built_in = spec.engine["engine"] in BUILT_IN_ENGINES
        self.has_files = not self.is_built_in or Path(spec.engine["model"]).exists()
        self.restarts = self.deaths = 0
        self._past_deaths: dict[int, Death] = {}  # by worker
        self.workers: dict[int, Worker] = {}  # the newest last
        self._machine = machine
        self._loading = machine.loading_lock(devices)
        self._backoff = Backoff()
        self._worker: Worker | None = None  # the last one that was ready
        self._counted: set[int] = set()  # the workers that have been that one
        self._started = asyncio.Event()
        self._task: asyncio.Task[None] | None = None
        self._unloading: asyncio.Task[None] | None = None
        self._changing = asyncio.Lock()  # for a restart or an unload

    @property
    def name(self) -> str:
        return f"replica {self.label}"

    @property
    def is_running(self) -> bool:
        return self._task is not None

    @property
    def has_loaded(self) -> bool:
        return self._worker is not None

    @property
    def is_loading(self) -> bool:
        is_due = self.is_running and not (self.has_loaded or self.failure)
        return is_due or any(not w.is_loaded for w in self.workers.values())

    @property
    def is_unloading(self) -> bool:
        return self._unloading is not None

    def statuses(self) -> list[ReplicaStatus]:
        serving = self._worker if self._worker and self._worker.is_loaded else None
        state = ReplicaState.RESTARTING if self._worker or self.restarts else ReplicaState.LOADING
        state = serving.status(is_counted=True).state if serving else state
        if self.is_unloading:
            state = ReplicaState.UNLOADING
        elif self.is_on_standby:
            state = ReplicaState.LOADING if self.is_loading else ReplicaState.UNLOADED
        newest = serving or next(reversed(self.workers.values()), None)
        status = ReplicaStatus(
            0,
            ReplicaState.FAILED if self.failure else state,
            self.restarts,
            self.deaths,
            [w.status(w.id in self._counted) for w in self.workers.values() if w.is_loaded],
            serving.id if serving else None,
            newest.process.pid if newest and newest.process and not newest.death else None,
            progress=next((w.progress for w in self.workers.values() if w.progress), ""),
        )
        return [status]

    def open_session(self, worker: int, opening: OpenSession) -> None:
        self.workers[worker].open_session(opening)

    def note_use(self, session: int, use: SessionUse) -> None:
        for worker in self.workers.values():
            if session in worker.sessions:
                worker.note_use(session, use)

    def close_session(self, worker: int, session: int) -> SessionEnd:
        if worker in self.workers:
            self.workers[worker].close_session(session)
        return SessionEnd(self.recent_deaths().get(worker))

    def recent_deaths(self) -> dict[int, Death]:
        return self._past_deaths | {w.id: w.death for w in self.workers.values() if w.death}

    def start(self) -> None:
        self._task = self._task or asyncio.create_task(self._run())

    def download(self) -> None:
        """It takes no room, so another model can serve meanwhile."""

        def end(life: asyncio.Task[str]) -> None:
            self.failure, self.has_files = worker.start_failure, not worker.start_failure
            self._forget(worker)

        if not self.workers:
            worker = self._machine.start_worker(self.spec, self.devices, only_downloads=True)
            self.workers[worker.id] = worker
            worker.life.add_done_callback(end)

    async def stop(self) -> None:
        if task := self._task:
            self._task = None
            task.cancel()
        for worker in self.workers.values():
            worker.stop()
        await asyncio.gather(*(w.retire(finish_jobs=False) for w in self.workers.values()))

    def unload(self) -> asyncio.Task[None]:
        """Interactive jobs finish first. `start` loads it again."""
        self.is_on_standby = True
        self._unloading = self._unloading or asyncio.create_task(self._unload())
        self._machine.note_change()
        return self._unloading

    async def _unload(self) -> None:
        async with self._changing:
            if task := self._task:
                task.cancel()
            state, workers = ReplicaState.UNLOADING, self.workers.values()
            await asyncio.gather(*(w.retire(w.id in self._counted, state) for w in workers))
            self._backoff = Backoff() if self.failure else self._backoff
            self._task = self._worker = self._unloading = self.failure = None
            self._machine.note_change()

    async def replace(self) -> None:
        async with self._changing:
            if not self.is_on_standby:
                await self._replace()
            elif self.failure:  # it may try again when it has work, and there is room
                self.unload()

    async def _replace(self) -> None:
        self._machine.spares.keep(())  # an operator may have changed a library in place
        old = self._worker
        if old and old.is_loaded and not old.leaves_room:
            await old.retire(finish_jobs=old.has_other_weights_than_disk)
        new = await self._start(instead_of=old)
        if old:
            await old.retire(finish_jobs=old.weights_epoch != new.weights_epoch)

    async def _run(self) -> None:
        while True:
            if worker := self._worker:
                await asyncio.wait([worker.life])
                worker.life.result()
                if worker is not self._worker:
                    continue
                delay = self._backoff.after_death(worker.served_seconds, worker.has_finished_a_job)
                await asyncio.sleep(delay)
            await self._start_with_retries(instead_of=worker)

    async def _start_with_retries(self, instead_of: Worker | None) -> None:
        while True:
            try:
                await self._start(instead_of)
            except StartError as error:
                if (delay := self._backoff.after_failed_start()) is None:
                    return await self._give_up(str(error))
                log.error("Replica %s will try again in %g s: %s", self.label, delay, error)
                await asyncio.sleep(delay)
            else:
                return None

    async def _give_up(self, reason: str) -> None:
        """Until the operator asks for a restart."""
        self.failure = reason
        self._started.clear()
        self._machine.note_change()
        await self._started.wait()

    async def _start(self, instead_of: Worker | None) -> Worker:
        async with self._loading:
            if self._worker and self._worker is not instead_of:
                return self._worker  # a death and a restart have both asked for one
            worker = self._machine.start_worker(self.spec, self.devices)
            self.workers[worker.id] = worker
            worker.life.add_done_callback(lambda _: self._forget(worker))
            await asyncio.wait([worker.ready, worker.life], return_when=asyncio.FIRST_COMPLETED)
            if not worker.ready.done():
                raise StartError(worker.life.result())
            if instead_of:
                self.restarts += 1
                log.info("Replica %s has a new worker", self.label)
            self._worker, self.failure = worker, None
            self.is_on_standby, self.has_files = self.is_unloading, True
            self._counted.add(worker.id)
            self._backoff.on_start()
            self._started.set()
            self._machine.note_change()
            return worker

    def _forget(self, worker: Worker) -> None:
        del self.workers[worker.id]
        if worker.death and worker.id in self._counted:
            self.deaths += 1
            deaths = [*self._past_deaths.items(), (worker.id, worker.death)]
            self._past_deaths = dict(deaths[-REMEMBERED_DEATHS:])
        self._counted.discard(worker.id)
        self._machine.note_change()
