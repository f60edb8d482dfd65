"""The whole process tree of `headrace serve`: an HTTP server and a pool round one dispatcher."""

import asyncio
import logging
import signal

from gateway.announce import Announcer
from gateway.api.app import create_app
from gateway.api.options import warn_of_dropped_defaults
from gateway.api.service import Service
from gateway.garbage import collect_garbage
from gateway.http.connections import Connections
from gateway.http.listener import Listener
from gateway.pool.pool import Pool
from gateway.queue.dispatcher import Dispatcher
from gateway.settings import ServeSettings
from shared.capabilities import Capabilities
from shared.errors import ErrorCode, Failure

log = logging.getLogger("headrace")

# The time that clients get to read their last error before the connections are dropped.
FAREWELL_SECONDS = 2

_SHUTTING_DOWN = Failure(ErrorCode.SHUTTING_DOWN, "The server is shutting down.")
_NO_ENGINE = Failure(ErrorCode.ENGINE_LOST, "The engine stopped, and cannot be started again.")


async def run_server(settings: ServeSettings) -> str | None:
    """Serve until a signal comes. If every replica fails first, return the reason."""

    def on_first_ready(engine: Capabilities) -> None:
        warn_of_dropped_defaults(engine, settings.api.disabled_options)
        announcer.ready(engine)

    listener = Listener(settings.host, settings.port)
    dispatcher = Dispatcher(settings.max_num_queued_reqs, settings.resume_timeout)
    pool = Pool(settings.pool, dispatcher, on_first_ready)
    service = Service(settings.api, dispatcher, pool)
    app = create_app(service, settings.cors, settings.host if listener.is_loopback else None)
    connections = Connections(app, settings.send_timeout)
    stop_signals = _handle_signals(pool, dispatcher)
    announcer = Announcer(listener.url, settings.pool.engine.model, service.names[0])

    async def drain() -> None:
        await stop_signals.acquire()
        dispatcher.refuse_new(_SHUTTING_DOWN)
        log.info("Stopping, after %d open requests", connections.open_requests)
        await connections.fall_quiet(
            settings.shutdown_timeout, is_urgent=lambda: not stop_signals.locked()
        )

    collector = asyncio.create_task(collect_garbage())
    workers = asyncio.create_task(pool.run())
    http = asyncio.create_task(connections.serve(listener.socket))
    draining = asyncio.create_task(drain())
    ended, _ = await asyncio.wait([workers, http, draining], return_when=asyncio.FIRST_COMPLETED)

    failure = _NO_ENGINE if workers.done() else _SHUTTING_DOWN
    dispatcher.refuse_new(failure)
    dispatcher.end_all(failure)
    for task in (workers, http, draining, collector):
        task.cancel()
    await connections.fall_quiet(FAREWELL_SECONDS)
    await connections.close()
    await asyncio.wait([workers])
    return next(filter(None, [task.result() for task in ended]), None)


def _handle_signals(pool: Pool, dispatcher: Dispatcher) -> asyncio.Semaphore:
    """The semaphore counts the signals to stop."""
    stop_signals = asyncio.Semaphore(0)

    def restart() -> None:
        if dispatcher.capabilities and not dispatcher.is_closing:
            pool.restart()
        else:
            log.warning("Ignoring SIGHUP while the server starts or stops")

    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGHUP, restart)
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, stop_signals.release)
    return stop_signals
