"""The whole process tree of a server: HTTP, batches, and each model's queue and pool."""

import asyncio
import signal
from pathlib import Path

from gateway import log
from gateway.announce import announce
from gateway.api.app import create_app
from gateway.config.schema import ServerConfig
from gateway.http.connections import Connections
from gateway.http.garbage import collect_garbage
from gateway.http.listener import Listener
from gateway.http.tls import Tls
from gateway.models.remotes import Remotes
from gateway.models.served_model import ServedModel
from gateway.supervisor.pool import NO_ENGINE, run_pools
from shared.capabilities import Capabilities
from shared.errors import ErrorCode, Failure

# The time that clients get to read their last error before the connections are dropped.
LAST_REPLY_SECONDS = 2

_SHUTTING_DOWN = Failure(ErrorCode.SHUTTING_DOWN, "The server is shutting down.")


async def run_server(config: ServerConfig) -> str | None:
    """Serve until a signal comes. If every replica fails first, return the reason."""
    server = Server(config)
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGHUP, server.restart_workers)
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, server.stop)
    return await server.run()


class Server:
    def __init__(self, config: ServerConfig, private_store: Path | None = None) -> None:
        """With a `private_store` for its batches, it serves only this process, and shows no URL."""
        self._config, network = config, config.network
        self._is_private = private_store is not None
        self._tls = Tls(config.tls) if config.tls.ssl_certfile else None
        self._listener = Listener(network.host, network.port, network.uds, bool(self._tls))
        self.url = self._listener.url
        self._models = [ServedModel(model, config) for model in config.models]
        app, self._batches = create_app(
            config, self._models, self._listener.is_loopback, private_store
        )
        self._connections = Connections(app, network.send_timeout)
        has_remotes = any(map(config.has_remote_workers, config.models))
        self._remotes = Remotes(config, self._models) if has_remotes else None
        self._stop_requests = asyncio.Semaphore(0)

    @property
    def has_loaded_a_model(self) -> bool:
        return any(served.pool.first_ready.done() for served in self._models)

    async def loaded(self) -> list[Capabilities]:
        """Waits until each model has had a worker."""
        return [await asyncio.shield(served.pool.first_ready) for served in self._models]

    def stop(self) -> None:
        """The first call drains, and the second does not wait."""
        self._stop_requests.release()

    def restart_workers(self) -> None:
        for pool in [served.pool for served in self._models]:
            if pool.can_restart:
                pool.restart()
            else:
                model = pool.settings.engine.model
                log.warning("Ignoring SIGHUP for %s, which is starting or stopping", model)

    async def run(self) -> str | None:
        """Until it is stopped. If every replica fails first, return the reason."""
        models, connections = self._models, self._connections
        await self._batches.resume()
        listener = None if self._is_private else self._listener
        background = [collect_garbage(), announce(listener, models, self._config)]
        background += [self._tls.refresh()] if self._tls else []
        helpers = list(map(asyncio.create_task, background))
        remotes = [asyncio.create_task(self._remotes.run())] if self._remotes else []
        workers = asyncio.create_task(run_pools([served.pool for served in models]))
        http = asyncio.create_task(connections.serve(self._listener.socket, self._tls))
        drain = asyncio.create_task(self._drain())
        vital: list[asyncio.Task[str | None]] = [workers, http, drain, *remotes]
        ended, _ = await asyncio.wait(vital, return_when=asyncio.FIRST_COMPLETED)

        failure = NO_ENGINE if workers.done() else _SHUTTING_DOWN
        for served in models:
            served.dispatcher.refuse_new(failure)
            served.dispatcher.end_all(failure)
        for task in (*vital, *helpers):
            task.cancel()
        await connections.wait_until_idle(LAST_REPLY_SECONDS)
        await connections.close()
        await self._batches.close()
        await asyncio.wait([workers, *remotes])
        self._listener.close()
        return next(filter(None, [task.result() for task in ended]), None)

    async def _drain(self) -> None:
        await self._stop_requests.acquire()
        for served in self._models:
            served.dispatcher.refuse_new(_SHUTTING_DOWN)
        if not self._is_private:
            log.info("Stopping, after %d open requests", self._connections.open_requests)
        await self._connections.wait_until_idle(
            self._config.network.shutdown_timeout,
            is_urgent=lambda: not self._stop_requests.locked(),
        )
