"""A server that a command starts for its own use."""

import asyncio
import contextlib
import os
import secrets
import signal
import socket
from collections.abc import Coroutine
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from gateway.config.schema import AccessConfig, KeyConfig, ServerConfig, TlsConfig
from gateway.front.run import serve
from gateway.front.server import FrontServer, SupervisorFrames
from gateway.http.listener import Listener
from gateway.models.served_model import ServedModel
from gateway.supervisor.messages import Launch
from gateway.supervisor.server import Supervisor
from shared.capabilities import Capabilities
from shared.errors import StartError

INTERRUPTED = 130  # the exit status after Ctrl-C

T = TypeVar("T")


class ServerError(StartError):
    """The server ended before the work did."""


def private_config(config: ServerConfig) -> ServerConfig:
    """It is on loopback, with a key that only this process knows."""
    return replace(
        config,
        network=replace(config.network, host="127.0.0.1", port=0, uds=None, shutdown_timeout=0),
        tls=TlsConfig(),
        access=AccessConfig(),
        telemetry=replace(config.telemetry, disable_access_log=True),
        keys=[KeyConfig("batch", secrets.token_hex())],
    )


class PrivateServer:
    """A supervisor whose front is a task of the same process."""

    def __init__(self, config: ServerConfig, batch_folder: Path) -> None:
        self._config = config
        self._batch_folder = batch_folder
        self._listener = Listener(config.network.host, config.network.port)
        self._supervisor = Supervisor(config, self._listener.socket, [], self._launch)
        self._models: asyncio.Future[list[ServedModel]] = asyncio.Future()
        self.url, self.stop = self._listener.url, self._supervisor.stop

    @property
    def has_loaded_a_model(self) -> bool:
        models = self._models.result() if self._models.done() else []
        return any(served.replicas.first_ready.done() for served in models)

    async def loaded(self) -> list[Capabilities]:
        """Waits until each model has had a worker."""
        models = await asyncio.shield(self._models)
        return [await asyncio.shield(served.replicas.first_ready) for served in models]

    async def run(self) -> str | None:
        """Until it is stopped. If every replica fails first, return the reason."""
        with contextlib.closing(self._listener):
            return await self._supervisor.run()

    async def _launch(self, control: socket.socket, listener: socket.socket) -> "_FrontTask":
        def make(launch: Launch, frames: SupervisorFrames) -> FrontServer:
            front = FrontServer(self._config, launch, frames, listener.dup(), self._batch_folder)
            if not self._models.done():
                self._models.set_result(front.state.models)
            return front

        return _FrontTask(asyncio.create_task(serve(control.dup(), make)))


class _FrontTask:
    def __init__(self, task: asyncio.Future[int]) -> None:
        self.pid, self.exit = os.getpid(), task

    @property
    def ending(self) -> str:
        return f"met a fault: {error!r}" if (error := self.exit.exception()) else "ended"

    async def stop(self, gently: bool) -> None:
        self.exit.cancel()
        await asyncio.wait([self.exit])


async def serve_during(server: PrivateServer, work: Coroutine[None, None, T]) -> T:
    working = asyncio.create_task(interruptible(work))
    working.add_done_callback(lambda _: server.stop())
    try:
        trouble = await server.run()
    finally:
        working.cancel()
        await asyncio.wait([working])
    if trouble:
        raise ServerError(" ".join(trouble.split()))
    return await working


async def interruptible(work: Coroutine[None, None, T]) -> T:
    task = asyncio.create_task(work)
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    return await task
