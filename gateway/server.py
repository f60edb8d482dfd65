"""The whole process tree of `headrace serve`: an HTTP server, and each model's queue and pool."""

import asyncio
import logging
import signal

from gateway.announce import announce
from gateway.api.app import create_app
from gateway.api.service import Service
from gateway.garbage import collect_garbage
from gateway.http.connections import Connections
from gateway.http.listener import Listener
from gateway.pool.fleet import run_pools
from gateway.pool.pool import NO_ENGINE, Pool
from gateway.settings import ServeSettings
from shared.errors import ErrorCode, Failure

log = logging.getLogger("headrace")

# The time that clients get to read their last error before the connections are dropped.
FAREWELL_SECONDS = 2

_SHUTTING_DOWN = Failure(ErrorCode.SHUTTING_DOWN, "The server is shutting down.")


async def run_server(settings: ServeSettings) -> str | None:
    """Serve until a signal comes. If every replica fails first, return the reason."""
    listener = Listener(settings.host, settings.port)
    services = [Service(model, len(settings.models) > 1) for model in settings.models]
    pools = [service.pool for service in services]
    app = create_app(services, settings, listener.is_loopback)
    connections = Connections(app, settings.send_timeout)
    stop_signals = _handle_signals(pools)

    async def drain() -> None:
        await stop_signals.acquire()
        for service in services:
            service.dispatcher.refuse_new(_SHUTTING_DOWN)
        log.info("Stopping, after %d open requests", connections.open_requests)
        await connections.fall_quiet(
            settings.shutdown_timeout, is_urgent=lambda: not stop_signals.locked()
        )

    collector = asyncio.create_task(collect_garbage())
    announcer = asyncio.create_task(announce(listener.url, services, bool(settings.keys)))
    workers = asyncio.create_task(run_pools(pools))
    http = asyncio.create_task(connections.serve(listener.socket))
    draining = asyncio.create_task(drain())
    ended, _ = await asyncio.wait([workers, http, draining], return_when=asyncio.FIRST_COMPLETED)

    failure = NO_ENGINE if workers.done() else _SHUTTING_DOWN
    for service in services:
        service.dispatcher.refuse_new(failure)
        service.dispatcher.end_all(failure)
    for task in (workers, http, draining, collector, announcer):
        task.cancel()
    await connections.fall_quiet(FAREWELL_SECONDS)
    await connections.close()
    await asyncio.wait([workers])
    return next(filter(None, [task.result() for task in ended]), None)


def _handle_signals(pools: list[Pool]) -> asyncio.Semaphore:
    """The semaphore counts the signals to stop."""
    stop_signals = asyncio.Semaphore(0)

    def restart() -> None:
        for pool in pools:
            if pool.can_restart:
                pool.restart()
            else:
                model = pool.settings.engine.model
                log.warning("Ignoring SIGHUP for %s, which is starting or stopping", model)

    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGHUP, restart)
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, stop_signals.release)
    return stop_signals
