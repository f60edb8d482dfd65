"""The process of `headrace worker`: a pool like a front's own, whose queue is across the link."""

import asyncio
import secrets
import socket

from msgspec.structs import replace

from gateway import log
from gateway.config.keys import KEY_VARIABLES
from gateway.config.schema import WorkerConfig
from gateway.config.values import state_dir
from gateway.supervisor.pool import Pool, run_pools
from gateway.telemetry.logs import gathers_worker_logs
from gateway.workers import messages
from gateway.workers.keys import LinkKey
from gateway.workers.link import Link
from gateway.workers.protocols import PoolSettings
from gateway.workers.uplink import Uplink
from shared.errors import StartError
from shared.wire import PROTOCOL_VERSION

LAST_MESSAGE_SECONDS = 0.2  # for ZeroMQ's thread to send it


class Agent:
    def __init__(self, config: WorkerConfig, key: LinkKey) -> None:
        self._config, node = config, config.node
        host, instance = socket.gethostname(), secrets.token_hex(16)
        register = messages.Register(
            PROTOCOL_VERSION, node.served_model_name or node.model, host, node.replicas, instance
        )
        self._link = Link(str(node.connect), config.link.link_timeout, key, register)
        self._uplink = Uplink(self._link.send)
        self._pool: Pool | None = None
        self._pool_tasks: list[asyncio.Task[None]] = []
        self._end: asyncio.Future[str | None] = asyncio.Future()

    @property
    def is_serving(self) -> bool:
        return self._uplink.is_serving and not self._end.done()

    def stop(self, trouble: str | None = None) -> None:
        if not self._end.done():
            self._end.set_result(trouble)

    def restart_engines(self) -> None:
        """Engines that are loading may have read the old weights, so they are replaced too."""
        if pool := self._pool:
            pool.first_ready.add_done_callback(
                lambda _: pool.restart().add_done_callback(self._on_restarted)
            )

    async def run(self) -> str | None:
        """Until it is stopped. If it is refused or every replica fails first, return the reason."""
        linking = asyncio.create_task(self._link.run(self._take, self._on_loss))
        linking.add_done_callback(self._on_task_done)
        try:
            return await self._end
        finally:
            await _cancel(self._pool_tasks)  # the link is still up, to hand the jobs over
            await _cancel([linking])

    def _take(self, message: messages.ToNode) -> None:
        match message:
            case messages.Commands() | messages.Drained():
                self._uplink.take(message)
            case messages.Welcome() if not self._end.done():
                self._on_welcome(message)
            case messages.Restart():
                self.restart_engines()
            case messages.Probe():
                self._link.send(message)

    def _on_restarted(self, outcome: asyncio.Future[str | None]) -> None:
        if not self._end.done():  # a worker that leaves is no failure of the restart
            self._link.send(messages.Restarted(outcome.result()))

    def _on_loss(self) -> None:
        self._uplink.set_linked(False)

    def _on_welcome(self, welcome: messages.Welcome) -> None:
        own, given = self._config.node, welcome.engine
        engine = replace(
            given,
            model=own.model,
            engine=own.engine or given.engine,
            flags=given.flags + self._config.engine_flags,  # the last of a flag counts
            state_dir=str(state_dir(own.state_dir)),
        )
        wanted = PoolSettings(
            engine,
            own.replicas,
            welcome.stall_timeout,
            own.gpus,
            gathers_worker_logs(self._config.log),
            is_spread=True,
            secret_variables=KEY_VARIABLES,
        )
        log.info("Joined the front at %s", own.connect)
        if self._pool is None or self._pool.settings != wanted:
            log.info("Loading %s%s", own.model, ", with new settings" if self._pool else "")
            self._uplink = Uplink(self._link.send)
            self._pool = Pool(wanted, self._uplink, None, welcome.first_worker)
            self._uplink.handles = self._pool.supervisors
            task = asyncio.create_task(self._run_pool(self._pool, self._pool_tasks))
            task.add_done_callback(self._on_task_done)
            self._pool_tasks = [*(old for old in self._pool_tasks if not old.done()), task]
        self._uplink.set_linked(True)

    async def _run_pool(self, pool: Pool, earlier: list[asyncio.Task[None]]) -> None:
        await _cancel(earlier)  # their engines hold the devices
        pool.first_ready.add_done_callback(lambda _: log.info("Headrace's worker is ready"))
        reason = await run_pools([pool])
        self._link.send(messages.GivingUp(reason))
        await asyncio.sleep(LAST_MESSAGE_SECONDS)
        raise StartError(reason)

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()):
            if not isinstance(error, StartError):
                log.error("The worker met a fault", exc_info=error)
            self.stop(str(error) or type(error).__name__)


async def _cancel(tasks: list[asyncio.Task[None]]) -> None:
    for task in tasks:
        if not task.cancelling():  # a second time would cut its clean-up short
            task.cancel()
    if tasks:
        await asyncio.wait(tasks)
