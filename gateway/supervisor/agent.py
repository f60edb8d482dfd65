"""The supervisor of `headrace worker`. Its fronts are across the link."""

import asyncio
import itertools
import os
import secrets
import socket

from msgspec.structs import replace

from gateway import log
from gateway.config.keys import KEY_VARIABLES
from gateway.config.schema import WorkerConfig
from gateway.config.values import state_dir
from gateway.supervisor.devices import assign_devices
from gateway.supervisor.folders import PrivateFolder, socket_folders
from gateway.supervisor.hosts import is_ready, replace_workers
from gateway.supervisor.machine import Machine
from gateway.supervisor.replica import ReplicaSupervisor
from gateway.supervisor.tunnels import Tunnels
from gateway.telemetry.logs import gathers_logs
from gateway.workers import messages
from gateway.workers.keys import LinkKey
from gateway.workers.link import Link
from gateway.workers.status import WorkerSpec
from shared.control import CONTROL_VERSION
from shared.errors import StartError

LAST_MESSAGE_SECONDS = 0.2  # for ZeroMQ's thread to send it
POLL_SECONDS = 0.05


class Agent:
    def __init__(self, config: WorkerConfig, key: LinkKey) -> None:
        self._config, node = config, config.node
        host, instance = socket.gethostname(), secrets.token_hex(16)
        register = messages.Register(
            CONTROL_VERSION, node.served_model_name or node.model, host, node.replicas, instance
        )
        self._link = Link(str(node.connect), config.link.link_timeout, key, register)
        [self._devices] = assign_devices([(node.replicas, node.gpus)], os.environ)
        self._folder = PrivateFolder(socket_folders())
        has_spares = not node.disable_spare_worker
        self._machine = Machine(
            gathers_logs(config.log), KEY_VARIABLES, self._folder, has_spares, self._review
        )
        self._tunnels = Tunnels(self._folder, self._link.send)
        self._replicas: list[ReplicaSupervisor] = []
        self._failed: set[ReplicaSupervisor] = set()
        self._sent: messages.NodeStatus | None = None
        self._is_linked = self._has_been_ready = False
        self._loading: list[asyncio.Task[None]] = []
        self._restarts: set[asyncio.Task[None]] = set()
        self._restarting = asyncio.Lock()
        self._end: asyncio.Future[str | None] = asyncio.Future()

    @property
    def is_serving(self) -> bool:
        return self._is_linked and any(map(is_ready, self._replicas)) and not self._end.done()

    def stop(self, trouble: str | None = None) -> None:
        if not self._end.done():
            self._end.set_result(trouble)

    def restart_engines(self) -> None:
        self._restarts.add(task := asyncio.create_task(self._restart()))
        task.add_done_callback(self._restarts.discard)

    async def run(self) -> str | None:
        """Until it is stopped. If it is refused or every replica fails first, return the reason."""
        linking = asyncio.create_task(self._link.run(self._take, self._on_loss))
        linking.add_done_callback(self._on_task_done)
        try:
            return await self._end
        finally:
            await self._stop_replicas(self._replicas, self._loading)  # the link is still up
            await self._machine.close()
            await asyncio.sleep(LAST_MESSAGE_SECONDS)
            linking.cancel()
            await asyncio.wait([linking])
            self._tunnels.close_all()
            self._folder.close()

    def _take(self, message: messages.ToNode) -> None:
        match message:
            case messages.Welcome():
                if not self._end.done():
                    self._on_welcome(message)
            case messages.Restart():
                self.restart_engines()
            case messages.Probe():
                self._link.send(message)
            case _:
                self._tunnels.take(message, self._replicas)

    def _on_loss(self) -> None:
        """The fronts have given this machine's jobs to others."""
        self._is_linked = False
        self._tunnels.close_all()

    def _on_welcome(self, welcome: messages.Welcome) -> None:
        own, given = self._config.node, welcome.spec.engine
        engine = given | {
            "model": own.model,
            "engine": own.engine or given["engine"],
            "flags": given["flags"] + self._config.engine_flags,  # the last of a flag counts
            "state_dir": str(state_dir(own.state_dir)),
        }
        spec = replace(welcome.spec, engine=engine)
        log.info("Joined the front at %s", own.connect)
        if not self._replicas or self._replicas[0].spec != spec:
            log.info("Loading %s%s", own.model, ", with new settings" if self._replicas else "")
            self._machine.worker_ids = itertools.count(welcome.first_worker)
            self._load(spec)
        self._is_linked, self._sent = True, None
        self._review()

    def _load(self, spec: WorkerSpec) -> None:
        old, earlier = self._replicas, self._loading
        self._replicas = new = [
            ReplicaSupervisor(str(number), spec, devices, self._machine)
            for number, devices in enumerate(self._devices)
        ]

        async def load() -> None:
            await self._stop_replicas(old, earlier)  # their engines hold the devices
            for replica in new if new is self._replicas and not self._end.done() else ():
                replica.start()

        self._loading, self._has_been_ready = [asyncio.create_task(load())], False

    async def _stop_replicas(
        self, replicas: list[ReplicaSupervisor], loading: list[asyncio.Task[None]]
    ) -> None:
        for task in self._restarts:
            task.cancel()
        await asyncio.gather(*loading)
        await asyncio.gather(*(replica.stop() for replica in replicas))

    async def _restart(self) -> None:
        """Engines that are loading may have read the old weights, so they are replaced too."""
        async with self._restarting:
            while not self._has_been_ready:  # noqa: ASYNC110
                await asyncio.sleep(POLL_SECONDS)
            self._link.send(messages.Restarted(await replace_workers(self._replicas)))

    def _review(self) -> None:
        replicas = self._replicas
        self._machine.keep_spares(replicas if self._has_been_ready else [])
        if not self._has_been_ready and any(map(is_ready, replicas)):
            self._has_been_ready = True
            log.info("Headrace's worker is ready")
        status = messages.NodeStatus(
            [status for replica in replicas for status in replica.statuses()],
            {worker: death for r in replicas for worker, death in r.recent_deaths().items()},
        )
        if self._is_linked and status != self._sent:
            self._sent = status
            self._link.send(status)
        failed = {replica for replica in replicas if replica.failure}
        for replica in failed - self._failed:
            if len(failed) < len(replicas):
                log.error("Replica %s has given up: %s", replica.label, replica.failure)
            elif not self._end.done():
                self._link.send(messages.GivingUp(str(replica.failure)))
                self.stop(replica.failure)
        self._failed = failed

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()):
            if not isinstance(error, StartError):
                log.error("The worker met a fault", exc_info=error)
            self.stop(str(error) or type(error).__name__)
