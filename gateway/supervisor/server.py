"""The supervisor of `headrace serve`: it keeps one front and that front's workers running."""

import asyncio
import contextlib
import socket
from collections.abc import Coroutine
from typing import Any

from gateway import log
from gateway.config.schema import ServerConfig
from gateway.supervisor import messages
from gateway.supervisor.control_socket import serve_control
from gateway.supervisor.fleet import Fleet
from gateway.supervisor.folders import PrivateFolder, socket_folders
from gateway.supervisor.front import Front, Launcher, launch_process
from gateway.supervisor.fronts import Fronts
from gateway.supervisor.machine import Machine
from gateway.supervisor.on_demand import OnDemand
from gateway.supervisor.reloader import Reloader
from gateway.supervisor.remotes import Remotes
from gateway.supervisor.state_folder import USAGE, hold_databases
from gateway.telemetry.logs import gathers_logs
from shared.errors import StartError

REVIEW_SECONDS = 1


class Supervisor:
    def __init__(
        self,
        config: ServerConfig,
        listener: socket.socket,
        arguments: list[str],
        private_launcher: Launcher | None = None,
    ) -> None:
        """With a `private_launcher`, it serves only its own process, and is not reloaded."""
        self._is_private = private_launcher is not None
        self._held = contextlib.ExitStack()
        self._folder = PrivateFolder(socket_folders())
        self._held.callback(self._folder.close)
        has_spares = not (config.general.disable_spare_worker or self._is_private)
        machine = Machine(
            gathers_logs(config.log),
            config.secret_variables,
            self._folder,
            has_spares,
            self._review,
        )
        self._fleet = Fleet(machine)
        self._on_demand = OnDemand(self._fleet)
        has_remotes = any(map(config.has_remote_workers, config.models))
        self._remotes = Remotes(config, self._fleet) if has_remotes else None
        if self._is_private:
            databases = messages.Databases(str(self._folder.path / USAGE.name))
        else:
            databases = hold_databases(config, self._folder.path, self._held)
        launch = private_launcher or launch_process
        self._fronts = Fronts(launch, listener, self._folder, self._take, machine.note_change)
        self._reloader = Reloader(self._fleet, self._fronts, self._folder, arguments, databases)
        self._tasks: set[asyncio.Task[Any]] = set()
        self._trouble: str | None = None
        self._stopping = asyncio.Event()

    def stop(self, trouble: str | None = None) -> None:
        """Only a first call with no trouble lets open requests finish."""
        is_urgent = self._stopping.is_set() or trouble is not None
        self._trouble = self._trouble or trouble
        self._stopping.set()
        self._reloader.close()
        for front in self._fronts.all:
            if front.folder:
                front.send(messages.Stop(is_urgent))
            else:
                front.stop()

    def restart(self) -> None:
        self._run_beside(self._reloader.request(messages.Reload(restarts=None)))

    async def run(self) -> str | None:
        """Until it is stopped. If every replica fails first, or the front, return the reason."""
        with self._held:
            self._run_beside(self._serve())
            self._run_beside(self._keep_reviewing())
            await self._stopping.wait()
            while self._fronts.all:
                await asyncio.wait([front.life for front in self._fronts.all])
                await asyncio.sleep(0)
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(self._fleet.close(), *self._tasks, return_exceptions=True)
        return self._trouble

    async def _serve(self) -> None:
        await self._reloader.start()
        if self._remotes:
            self._run_beside(self._remotes.run())
        if not self._is_private:
            self._run_beside(serve_control(self._folder, self._reloader.request))
        await self._reloader.keep_a_front()

    def _run_beside(self, work: Coroutine[None, None, object]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._on_task_done)

    def _on_task_done(self, task: asyncio.Task[Any]) -> None:
        self._tasks.remove(task)
        if task.cancelled() or (error := task.exception()) is None:
            return
        if not isinstance(error, StartError):
            log.error("The supervisor met a fault", exc_info=error)
        if not (self._stopping.is_set() and isinstance(error, StartError)):
            self.stop(str(error) or type(error).__name__)

    def _take(self, front: Front, message: messages.FromFront) -> None:
        async def answer(request: messages.Reload) -> None:
            front.send(await self._reloader.request(request))

        async def set_loaded(request: messages.SetLoaded) -> None:
            try:
                await self._on_demand.set_loaded(request.model, request.is_loaded)
            except StartError as error:
                front.send(messages.Reloaded(request.id, trouble=str(error)))
            else:
                front.update_sessions()  # so that its answer agrees with /status
                front.send(messages.Reloaded(request.id))

        async def restart_receiver(request: messages.RestartReceiver) -> None:
            machine, pool = self._fleet.machine, self._fleet.current[request.model]
            try:
                await machine.receiver.restart(machine.environment(pool.replicas[0].devices))
            except OSError as error:
                front.send(messages.Reloaded(request.id, trouble=str(error)))
            else:
                front.send(messages.Reloaded(request.id, address=str(machine.receiver.address)))

        if isinstance(message, messages.Reload):
            self._run_beside(answer(message))
        elif isinstance(message, messages.SetLoaded):
            self._run_beside(set_loaded(message))
        elif isinstance(message, messages.RestartReceiver):
            self._run_beside(restart_receiver(message))
        else:
            self._fleet.machine.note_change()

    async def _keep_reviewing(self) -> None:
        while True:
            await asyncio.sleep(REVIEW_SECONDS)
            self._review()

    def _review(self) -> None:
        pools = list(self._fleet.current.values())
        if not self._reloader.may_roll_back:
            for pool in dict.fromkeys([*pools, *self._fronts.draining_pools()]):
                pool.review(has_siblings=len(pools) > 1)
        if any(pool.has_served or pool.failure for pool in pools):
            for pool in pools:  # the server has started, so requests may now wait for these
                pool.has_served |= any(replica.is_on_standby for replica in pool.replicas)
        self._on_demand.review(self._fronts.all, self._fronts.draining_pools())
        for front in self._fronts.all:
            front.update_sessions()
        if serving := self._fronts.current:
            serving.send_if_changed(messages.Incoming(self._fleet.incoming()))
        self._fleet.stop_unused(self._fronts.draining_pools())
        self._fleet.machine.keep_spares(
            [*self._fleet.replicas, *(r for p in pools for r in p.replicas)]
        )
        if pools and all(failures := [pool.failure or "" for pool in pools]) and not self._trouble:
            self.stop("; ".join(failures))
