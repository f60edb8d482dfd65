"""What all the workers of one supervisor share."""

import asyncio
import itertools
import logging
from collections import defaultdict
from collections.abc import Callable

from gateway import log
from gateway.supervisor.devices import Devices
from gateway.supervisor.process import child_environment
from gateway.supervisor.worker import Worker
from gateway.workers.status import WorkerSpec
from shared.control import WorkerSettings


class Machine:
    def __init__(
        self, gathers_logs: bool, secret_variables: frozenset[str], on_change: Callable[[], None]
    ) -> None:
        """`on_change` is called in the next turn of the event loop after any `note_change`."""
        self.gathers_logs = gathers_logs  # or workers write to the same standard error themselves
        self.secret_variables = secret_variables  # which workers must not inherit
        self.worker_ids = itertools.count()
        self._on_change = on_change
        self._has_changed = False
        self._loading: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    def loading_lock(self, devices: Devices) -> asyncio.Lock:
        """Replicas on the same GPUs must load in turn."""
        return self._loading[devices.gpus] if devices.gpus else asyncio.Lock()

    def start_worker(self, spec: WorkerSpec, devices: Devices) -> Worker:
        settings = WorkerSettings(
            next(self.worker_ids),
            spec.protocol,
            spec.engine,
            logging.getLevelName(log.getEffectiveLevel()),
            spec.stall_timeout,
            self.gathers_logs,
        )
        environment = child_environment(self.secret_variables) | devices.environment
        return Worker(settings, environment, spec.is_spread, self.note_change)

    def note_change(self) -> None:
        if not self._has_changed:
            self._has_changed = True
            asyncio.get_running_loop().call_soon(self._report_change)

    def _report_change(self) -> None:
        self._has_changed = False
        self._on_change()
