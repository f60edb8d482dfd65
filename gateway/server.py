"""The whole process tree of `headrace serve`: an HTTP server and a pool round one dispatcher."""

import asyncio
import gc
import logging
import signal

from hypercorn.asyncio import serve

from gateway.announce import Announcer
from gateway.api.app import create_app
from gateway.api.options import warn_of_dropped_defaults
from gateway.api.service import Service
from gateway.listener import Listener
from gateway.pool.pool import Pool
from gateway.queue.dispatcher import Dispatcher
from gateway.settings import ServeSettings
from shared.capabilities import Capabilities
from shared.errors import ErrorCode, Failure
from shared.settings import GC_THRESHOLD

log = logging.getLogger("headrace")

# The time that clients get to read their last error before the connections are dropped.
FAREWELL_SECONDS = 2


async def run_server(settings: ServeSettings) -> str | None:
    """Serve until a signal comes. If the engine fails first, return the reason."""
    listener = Listener(settings.host, settings.port)
    dispatcher = Dispatcher(settings.max_num_queued_reqs)
    service = Service(settings.api, dispatcher)
    app = create_app(service, settings.cors, settings.host if listener.is_loopback else None)
    announcer = Announcer(listener.url, settings.engine.model, service.names[0])

    def on_ready(engine: Capabilities) -> None:
        warn_of_dropped_defaults(engine, settings.api.disabled_options)
        announcer.ready(engine)

    gc.freeze()
    gc.set_threshold(GC_THRESHOLD)

    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    pool = asyncio.create_task(Pool(settings.engine, dispatcher, on_ready).run())
    http = asyncio.create_task(
        serve(app, listener.hand_to_hypercorn(), shutdown_trigger=stop.wait)  # type: ignore[arg-type]
    )
    for task in (pool, http):
        task.add_done_callback(lambda _: stop.set())
    await stop.wait()

    if not pool.done():
        log.info("Stopping")
        dispatcher.close(Failure(ErrorCode.SHUTTING_DOWN, "The server is shutting down."))
        pool.cancel()
    await asyncio.wait([http], timeout=FAREWELL_SECONDS)
    await asyncio.wait([pool])
    if http.done():
        http.result()
    return None if pool.cancelled() else pool.result()
