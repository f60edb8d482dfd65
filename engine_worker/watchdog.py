"""The thread that tells the front that the worker is alive, and whether it is stuck."""

import contextlib
import faulthandler
import functools
import logging
import threading
import time
from collections.abc import Callable

import psutil

from engine_worker.stalls import Activity, Effort
from shared.channels import Sender
from shared.settings import WorkerSettings, report_address
from shared.wire import Pulse

log = logging.getLogger("headrace.worker")

# Of one core. Polling and timers use less, and a model on a crowded machine gets more.
BUSY_SHARE = 0.1


def start_watchdog(settings: WorkerSettings, activities: list[Activity]) -> None:
    arguments = (settings, activities, _EffortMeter().read)
    threading.Thread(target=_watch, args=arguments, name="watchdog", daemon=True).start()


def _watch(
    settings: WorkerSettings, activities: list[Activity], read_effort: Callable[[], Effort]
) -> None:
    reports: Sender[Pulse] = Sender(report_address(settings.socket_dir))
    stuck = 0.0
    while stuck < settings.stall_timeout:
        reports.send(Pulse(settings.worker, stuck))
        time.sleep(settings.pulse_seconds)
        # Ticks are counted, as a clock would also count the time that the machine slept.
        effort = functools.cache(read_effort)
        for activity in activities:
            activity.tick(settings.pulse_seconds, effort)
        stuck = max(activity.stuck_seconds for activity in activities)
    log.error("The worker is stuck. Its threads are here:")
    faulthandler.dump_traceback()
    reports.send(Pulse(settings.worker, stuck))
    threading.Event().wait()  # the front ends this process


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
