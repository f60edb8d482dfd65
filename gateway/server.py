"""The whole process tree of a server: HTTP, batches, and each model's queue and pool."""

import asyncio
import logging
import signal

from gateway.announce import announce
from gateway.api.app import create_app, create_desk
from gateway.api.keyring import Keyring
from gateway.api.service import Service
from gateway.garbage import collect_garbage
from gateway.http.connections import Connections
from gateway.http.listener import Listener
from gateway.http.tls import Tls
from gateway.pool.fleet import run_pools
from gateway.pool.pool import NO_ENGINE
from gateway.remote.remotes import Remotes
from gateway.settings import ServeSettings
from shared.capabilities import Capabilities
from shared.errors import ErrorCode, Failure

log = logging.getLogger("headrace")

# The time that clients get to read their last error before the connections are dropped.
FAREWELL_SECONDS = 2

_SHUTTING_DOWN = Failure(ErrorCode.SHUTTING_DOWN, "The server is shutting down.")


async def run_server(settings: ServeSettings) -> str | None:
    """Serve until a signal comes. If every replica fails first, return the reason."""
    server = Server(settings)
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGHUP, server.restart_workers)
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, server.stop)
    return await server.run()


class Server:
    def __init__(self, settings: ServeSettings, is_private: bool = False) -> None:
        """A private one serves only the process that it is in, so it does not show its URL."""
        self._settings = settings
        self._is_private = is_private
        self._tls = Tls(settings.tls) if settings.tls else None
        self._listener = Listener(settings.host, settings.port, settings.uds, bool(self._tls))
        self.url = self._listener.url
        self._services = [Service(model, len(settings.models) > 1) for model in settings.models]
        keyring = Keyring(settings.keys)
        self._desk = create_desk(self._services, keyring, settings)
        app = create_app(self._services, keyring, self._desk, settings, self._listener.is_loopback)
        self._connections = Connections(app, settings.send_timeout)
        self._remotes = Remotes(settings, self._services) if settings.link else None
        self._stop_requests = asyncio.Semaphore(0)

    @property
    def has_loaded_a_model(self) -> bool:
        return any(service.pool.first_ready.done() for service in self._services)

    async def loaded(self) -> list[Capabilities]:
        """Waits until each model has had a worker."""
        return [await asyncio.shield(service.pool.first_ready) for service in self._services]

    def stop(self) -> None:
        """The first call drains, and the second does not wait."""
        self._stop_requests.release()

    def restart_workers(self) -> None:
        for pool in [service.pool for service in self._services]:
            if pool.can_restart:
                pool.restart()
            else:
                model = pool.settings.engine.model
                log.warning("Ignoring SIGHUP for %s, which is starting or stopping", model)

    async def run(self) -> str | None:
        """Until it is stopped. If every replica fails first, return the reason."""
        services, connections = self._services, self._connections
        await self._desk.resume()
        listener = None if self._is_private else self._listener
        chores = [collect_garbage(), announce(listener, services, self._settings)]
        chores += [self._tls.refresh()] if self._tls else []
        helpers = list(map(asyncio.create_task, chores))
        remotes = [asyncio.create_task(self._remotes.run())] if self._remotes else []
        workers = asyncio.create_task(run_pools([service.pool for service in services]))
        http = asyncio.create_task(connections.serve(self._listener.socket, self._tls))
        drain = asyncio.create_task(self._drain())
        vital: list[asyncio.Task[str | None]] = [workers, http, drain, *remotes]
        ended, _ = await asyncio.wait(vital, return_when=asyncio.FIRST_COMPLETED)

        failure = NO_ENGINE if workers.done() else _SHUTTING_DOWN
        for service in services:
            service.dispatcher.refuse_new(failure)
            service.dispatcher.end_all(failure)
        for task in (*vital, *helpers):
            task.cancel()
        await connections.fall_quiet(FAREWELL_SECONDS)
        await connections.close()
        await self._desk.close()
        await asyncio.wait([workers, *remotes])
        self._listener.close()
        return next(filter(None, [task.result() for task in ended]), None)

    async def _drain(self) -> None:
        await self._stop_requests.acquire()
        for service in self._services:
            service.dispatcher.refuse_new(_SHUTTING_DOWN)
        if not self._is_private:
            log.info("Stopping, after %d open requests", self._connections.open_requests)
        await self._connections.fall_quiet(
            self._settings.shutdown_timeout, is_urgent=lambda: not self._stop_requests.locked()
        )
