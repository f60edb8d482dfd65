"""What all the workers of one supervisor share."""

import asyncio
import itertools
import logging
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from gateway import log
from gateway.supervisor.devices import Devices
from gateway.supervisor.folders import PrivateFolder
from gateway.supervisor.process import child_environment
from gateway.supervisor.receiver import Receiver
from gateway.supervisor.spares import ProcessKind, Spares, start_process
from gateway.supervisor.worker import Worker
from gateway.workers.status import WorkerSpec
from shared.control import WorkerSettings

if TYPE_CHECKING:
    from gateway.supervisor.replica import ReplicaSupervisor


class Machine:
    def __init__(
        self,
        gathers_logs: bool,
        secret_variables: frozenset[str],
        folder: PrivateFolder,
        has_spares: bool,
        on_change: Callable[[], None],
    ) -> None:
        """`on_change` is called in the next turn of the event loop after any `note_change`."""
        self.gathers_logs = gathers_logs  # or workers write to the same standard error themselves
        self.secret_variables = secret_variables  # which workers must not inherit
        self.worker_ids = itertools.count()
        self.spares, self.has_spares = Spares(), has_spares
        self._folder = folder
        self._weights = folder.path / "weights"
        self.receiver = Receiver(self._weights, gathers_logs)
        self._on_change = on_change
        self._has_changed = False
        self._loading: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    def loading_lock(self, devices: Devices) -> asyncio.Lock:
        """Replicas on the same GPUs must load in turn."""
        return self._loading[devices.gpus] if devices.gpus else asyncio.Lock()

    def start_worker(
        self, spec: WorkerSpec, devices: Devices, only_downloads: bool = False
    ) -> Worker:
        folder = str(self._folder.path / f"worker-{(number := next(self.worker_ids))}")
        level = logging.getLevelName(log.getEffectiveLevel())
        settings = WorkerSettings(
            *(number, spec.protocol, spec.engine, level, spec.stall_timeout, folder),
            only_downloads=only_downloads,
            weights_folder=str(self._weights),
        )
        kind = self._kind(spec, devices)
        start = partial(start_process, is_spare=False) if only_downloads else self.spares.take
        worker = Worker(settings, partial(start, kind), spec.is_spread, self.note_change)
        worker.life.add_done_callback(lambda _: self._folder.remove(folder))
        return worker

    def keep_spares(self, replicas: list["ReplicaSupervisor"]) -> None:
        """A spare starts only while nothing loads, as it would take the same cores."""
        slow = [replica for replica in replicas if replica.is_built_in and not replica.failure]
        self.spares.keep(
            {self._kind(replica.spec, replica.devices) for replica in slow if self.has_spares},
            may_start=not any(replica.is_loading for replica in replicas),
        )

    async def close(self) -> None:
        self.has_spares = False
        await asyncio.gather(self.spares.close(), self.receiver.stop())

    def environment(self, devices: Devices) -> dict[str, str]:
        return child_environment(self.secret_variables) | devices.environment

    def _kind(self, spec: WorkerSpec, devices: Devices) -> ProcessKind:
        environment = frozenset(self.environment(devices).items())
        return ProcessKind(spec.engine["engine"], environment, self.gathers_logs)

    def note_change(self) -> None:
        if not self._has_changed:
            self._has_changed = True
            asyncio.get_running_loop().call_soon(self._report_change)

    def _report_change(self) -> None:
        self._has_changed = False
        self._on_change()
