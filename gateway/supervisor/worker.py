"""One worker, from the start of its process until the last of its children is gone."""

import asyncio
import signal
import time
from collections.abc import Awaitable, Callable
from typing import Any

import psutil

from gateway import log
from gateway.scheduler.crashes import Death
from gateway.scheduler.replica import ReplicaState
from gateway.supervisor.process import ChildProcess
from gateway.supervisor.sources import Sources, stamp_sources
from gateway.supervisor.spares import WorkerFrames, WorkerProcess
from gateway.supervisor.weights import hash_weights, stamp_weights
from gateway.workers.status import SessionUse, WorkerStatus
from shared import control
from shared.control import WorkerSettings

# Past this share of --stall-timeout, a worker gets no new jobs and does not count as healthy.
UNRESPONSIVE_SHARE = 1 / 3
LAST_MESSAGE_SECONDS = 1
DRAIN_POLL_SECONDS = 0.05
LOG_PROGRESS_SECONDS = 10


class Worker:
    def __init__(
        self,
        settings: WorkerSettings,
        start: Callable[[], Awaitable[WorkerProcess]],
        is_spread: bool,
        on_change: Callable[[], None],
    ) -> None:
        self.id = settings.worker
        self.process: ChildProcess | None = None
        self.sessions: dict[int, SessionUse] = {}
        self.sources: Sources | None = None
        self.weights_epoch, self.progress = "", "starting"
        self.is_loaded = self.on_accelerator = self.has_finished_a_job = False
        self.death: Death | None = None
        self.served_seconds = 0.0
        self._settings = settings
        self._on_change = on_change
        self._stamp = self._weights_mark = stamp_weights(settings.engine)
        self._frames: WorkerFrames | None = None
        self._leaving_as: ReplicaState | None = None
        self._is_stalled = False
        self._silent_seconds = self._stuck_seconds = 0.0
        self.start_failure: str | None = None
        self._started_at = self._logged_at = time.monotonic()
        loop = asyncio.get_running_loop()
        self._stopping: asyncio.Future[None] = loop.create_future()
        self.ready: asyncio.Future[Any] = loop.create_future()  # once a front has accepted it
        # Its result says how the worker ended.
        self.life = asyncio.create_task(self._live(start, is_spread))

    def status(self, is_counted: bool) -> WorkerStatus:
        state = ReplicaState.STALLED if self._is_stalled else ReplicaState.READY
        state = self._leaving_as or state
        return WorkerStatus(
            self.id, state if is_counted else ReplicaState.LOADING, self.weights_epoch
        )

    @property
    def has_other_weights_than_disk(self) -> bool:
        return self._stamp != stamp_weights(self._settings.engine)

    @property
    def leaves_room(self) -> bool:
        """Whether a second copy of the model can be loaded while this one serves."""
        memory = self.process.memory() if self.process else 0
        return not self.on_accelerator and memory < psutil.virtual_memory().available

    def open_session(self, opening: control.OpenSession) -> None:
        assert self._frames
        self.sessions[opening.session] = SessionUse()
        self._frames.send(opening)

    def close_session(self, session: int) -> None:
        assert self._frames
        del self.sessions[session]
        self._frames.send(control.CloseSession(session))

    def note_use(self, session: int, use: SessionUse) -> None:
        self.sessions[session] = use
        if use.refusal:
            self.start_failure = use.refusal
            self.stop()
        elif use.is_accepted and not self.ready.done():
            self.ready.set_result(None)

    def stop(self) -> None:
        if not self._stopping.done():
            self._stopping.set_result(None)

    async def retire(
        self, finish_jobs: bool, state: ReplicaState = ReplicaState.RESTARTING
    ) -> None:
        """Without `finish_jobs`, its jobs are resumed elsewhere. `state` says which may finish."""
        if finish_jobs:
            self._leaving_as = state
            self._on_change()
            while self.is_loaded and not all(use.is_drained for use in self.sessions.values()):  # noqa: ASYNC110
                await asyncio.sleep(DRAIN_POLL_SECONDS)
        self.stop()
        await asyncio.wait([self.life])

    async def _live(self, start: Callable[[], Awaitable[WorkerProcess]], is_spread: bool) -> str:
        engine = self._settings.engine
        self.sources = await asyncio.to_thread(stamp_sources, engine)
        if is_spread:
            self._weights_mark = await asyncio.to_thread(hash_weights, engine, self._stopping.done)
        try:
            process, self._frames = await start()
        except OSError as error:
            return f"cannot start a worker process: {error}"
        self.process = process
        self._frames.send(self._settings)
        reading = asyncio.create_task(self._read())
        try:
            ending = await self._serve(process)
            await asyncio.wait([reading], timeout=LAST_MESSAGE_SECONDS)  # it may say why it failed
        finally:
            reading.cancel()
            self._frames.close()
        if not self.is_loaded and ending.endswith(f"signal {signal.SIGKILL.value}"):
            ending += " as it loaded, which is how the system ends one that runs out of memory"
            ending += ". Stop other programs, or choose a smaller model"
        return self.start_failure or f"the worker process {process.pid} {ending}"

    async def _serve(self, process: ChildProcess) -> str:
        death, ending = None, "was stopped"
        try:
            await self._watch(process, until=self.ready)
            await process.note_family()
            death, ending = await self._watch(process) or (death, ending)
        finally:
            if death and self.ready.done():
                log.warning("Worker process %d %s", process.pid, ending)
            self.death, self.is_loaded = death, False
            self.stop()
            self._on_change()
            await process.stop(gently=death is None)
        return ending

    async def _read(self) -> None:
        assert self._frames
        while message := await self._frames.receive():
            self._silent_seconds = 0
            match message:
                case control.Heartbeat():
                    self._stuck_seconds = message.stuck_seconds
                case control.FinishedAJob():
                    self.has_finished_a_job = True
                case control.Progress():
                    self._note_progress(message.text)
                case control.Loaded() if not self._stopping.done():
                    self.progress = ""
                    self.weights_epoch = f"{message.revision} {self._weights_mark}"
                    self.is_loaded, self.on_accelerator = True, message.on_accelerator
                    self._on_change()
                case control.StartFailed():
                    self.start_failure = message.reason
                    self.stop()

    def _note_progress(self, text: str) -> None:
        if (now := time.monotonic()) >= self._logged_at + LOG_PROGRESS_SECONDS:
            self._logged_at, seconds = now, now - self._started_at
            log.info("Still loading %s (%.0f s): %s", self._settings.engine["model"], seconds, text)
        if text != self.progress:
            self.progress = text
            self._on_change()

    async def _watch(
        self, process: ChildProcess, until: asyncio.Future[None] | None = None
    ) -> tuple[Death, str] | None:
        tick, limit = self._settings.heartbeat_seconds, self._settings.stall_timeout
        ends: list[asyncio.Future[Any]] = [process.exit, self._stopping, *filter(None, [until])]
        while max(self._silent_seconds, self._stuck_seconds) < limit:
            if (await asyncio.wait(ends, timeout=tick, return_when=asyncio.FIRST_COMPLETED))[0]:
                if not process.exit.done():
                    return None
                return Death.CRASHED if process.has_crashed else Death.KILLED, process.ending
            # Ticks are counted, as a clock would also count the time that this process was held up.
            if self.is_loaded:
                self.served_seconds += tick
                self._silent_seconds += tick
                lag = max(self._silent_seconds, self._stuck_seconds)
                if (lag >= UNRESPONSIVE_SHARE * limit) != self._is_stalled:
                    self._is_stalled = not self._is_stalled
                    self._on_change()
            else:  # loading can be silent for hours
                self._silent_seconds = self._silent_seconds + tick if process.is_frozen else 0
        if self._stuck_seconds >= limit:
            return Death.CRASHED, f"made no progress for {limit:g} s"
        return Death.KILLED, f"did not answer for {limit:g} s"
