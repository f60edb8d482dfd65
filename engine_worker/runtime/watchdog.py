"""The threads that tell the supervisor that the worker is alive, and whether it is stuck."""

import contextlib
import faulthandler
import functools
import threading
import time

import psutil

from engine_worker import log
from engine_worker.runtime.stalls import Activity, Effort
from engine_worker.stepping.core_process import CoreProcess
from shared.control import Heartbeat, WorkerSettings
from shared.frames import BlockingFrames

# Of one core. Polling and timers use less, and a model on a crowded machine gets more.
BUSY_SHARE = 0.1
# More time than this between two looks means that the whole machine was paused.
MOST_HEARTBEATS_PER_LOOK = 5


class Watchdog:
    """Heartbeats have their own thread: beside one that holds the GIL, a look can take seconds."""

    def __init__(
        self,
        settings: WorkerSettings,
        supervisor: BlockingFrames,
        activities: list[Activity],
        core: CoreProcess | None,
    ) -> None:
        self._core = core
        self._supervisor = supervisor
        self._settings = settings
        self._activities = activities
        self._read_effort = _EffortMeter().read
        self._stuck_seconds = 0.0

    def start(self) -> None:
        for work in (self._send_heartbeats, self._watch):
            threading.Thread(target=work, name="watchdog", daemon=True).start()

    def _send_heartbeats(self) -> None:
        with contextlib.suppress(ConnectionError):  # the supervisor has died, so this will too
            while True:
                self._supervisor.send(Heartbeat(self._stuck_seconds))
                time.sleep(self._settings.heartbeat_seconds)

    def _watch(self) -> None:
        interval, limit = self._settings.heartbeat_seconds, self._settings.stall_timeout
        looked_at = time.monotonic()
        while self._stuck_seconds < limit:  # the supervisor then ends this process
            time.sleep(interval)
            seconds = min(time.monotonic() - looked_at, MOST_HEARTBEATS_PER_LOOK * interval)
            looked_at = time.monotonic()
            effort = functools.cache(self._read_effort)
            for activity in self._activities:
                activity.tick(seconds, effort)
            stuck = max(activity.stuck_seconds for activity in self._activities)
            if stuck >= limit:
                log.error("The worker is stuck. Its threads are here:")
                faulthandler.dump_traceback()
                if self._core:
                    self._core.dump_stacks()
            self._stuck_seconds = stuck


class _EffortMeter:
    """Measures the CPU time of the worker and its children, since the last reading."""

    def __init__(self) -> None:
        self._worker = psutil.Process()
        self._first_children = set(self._worker.children(recursive=True))
        self._read_at = time.monotonic()
        self._used = 0.0

    def read(self) -> Effort:
        children = set(self._worker.children(recursive=True))
        if any(map(_is_running, children - self._first_children)):
            return Effort.COMPILING  # engines build kernels on first use, with a compiler
        now = time.monotonic()
        used = time.process_time() - time.thread_time() + sum(map(_cpu_seconds, children))
        is_busy = used - self._used > BUSY_SHARE * (now - self._read_at)
        self._read_at, self._used = now, used
        return Effort.COMPUTING if is_busy else Effort.NONE


def _is_running(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.status() == psutil.STATUS_RUNNING
    return False


def _cpu_seconds(process: psutil.Process) -> float:
    with contextlib.suppress(psutil.Error):
        return sum(process.cpu_times()[:2])
    return 0
