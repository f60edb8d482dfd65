"""The app and a scripted engine, on threads of the test's own process.

It runs on Hypercorn as that comes, without Headrace's patches, so the app may use only ASGI.
"""

import asyncio
import contextlib
import socket
import sqlite3
import tempfile
import threading
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue

import httpx
import hypercorn.asyncio
import msgspec

from engine_worker.engines.choose import load_engine
from engine_worker.runtime.intake import prepare
from engine_worker.runtime.loop import EngineLoop, stage, stepper_of
from gateway.api.app import create_app
from gateway.api.core.recorded import revive
from gateway.config.load import load_config
from gateway.scheduler.replica import Replica
from gateway.supervisor.client import SupervisorClient
from gateway.supervisor.messages import Databases
from gateway.workers.replica_set import NO_ENGINE
from shared.wire import Ask, Command, Prepare, PrepareResults, Run, Step
from tests.support.server import ECHO, HttpClient


class InProcessServer(HttpClient):
    """It takes the arguments of `headrace serve`."""

    def __init__(self, *arguments, engine=ECHO):
        self._state = tempfile.TemporaryDirectory()
        flags = ["--engine", engine, "--state-dir", self._state.name]
        config = load_config([*flags, *map(str, arguments)])
        listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        # After a reply that comes before the request's body, this Hypercorn closes with no notice.
        no_reuse = httpx.Limits(max_keepalive_connections=0)
        self.http = httpx.Client(base_url=self.url, timeout=60, trust_env=False, limits=no_reuse)
        self._stop = Future()
        serving = self._serve(config, listener)
        self._thread = threading.Thread(target=asyncio.run, args=[serving], daemon=True)
        self._thread.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.http.close()
        self._stop.set_result(None)
        self._thread.join(10)
        assert not self._thread.is_alive(), "the server does not stop"
        self._state.cleanup()

    def wait_until_ready(self):
        """Connections wait in the listener's backlog until the engine is there."""
        return self

    wait_until_listening = wait_until_ready

    def stored_bytes(self):
        """The contents of all its request records."""
        query = "SELECT data FROM parts UNION ALL SELECT data FROM entries"
        with contextlib.closing(sqlite3.connect(f"{self._state.name}/records.sqlite")) as database:
            return b"".join(data for (data,) in database.execute(query))

    async def _serve(self, config, listener):
        options = hypercorn.Config.from_mapping(bind=f"fd://{listener.detach()}", loglevel="error")
        options.graceful_timeout = 1
        folder = self._state.name
        databases = Databases(f"{folder}/usage.sqlite", f"{folder}/records.sqlite", True, folder)
        app, state = create_app(config, SupervisorClient(1, print), databases, is_loopback=True)
        models = state.models
        await state.keys.open(refuses_clashes=True)
        await state.ledger.open()
        await state.records.database.open()
        maintaining = asyncio.create_task(state.records.maintain(partial(revive, state)))
        workers = [_Worker(model) for model in models]

        async def until_stopped():
            while not self._stop.done():
                await asyncio.sleep(0.05)
                for model in models:
                    model.dispatcher.tick(0.05)
            for model in models:
                model.dispatcher.end_all(NO_ENGINE)

        try:
            await hypercorn.asyncio.serve(app, options, shutdown_trigger=until_stopped)
        finally:
            maintaining.cancel()
            await state.records.close(NO_ENGINE)
            await state.records.database.close()
            await state.batches.close()
            await state.ledger.close()
            await state.keys.close()
            for worker in workers:
                worker.stop()


class _Worker:
    """The worker's own loop and processing, with a queue in place of ZeroMQ."""

    def __init__(self, model):
        self._engine = engine = load_engine(model.settings)
        self._dispatcher, self._commands = model.dispatcher, SimpleQueue()
        self._report = asyncio.get_running_loop().call_soon_threadsafe
        replica = Replica(engine.capabilities.max_num_seqs, "", self._send)
        self._dispatcher.on_hello(0, replica, engine.capabilities)
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def stop(self):
        self._commands.put(None)
        self._thread.join()

    def _send(self, command):
        self._commands.put(msgspec.msgpack.decode(msgspec.msgpack.encode(command), type=Command))

    def _run(self):
        loop = EngineLoop(stepper_of(self._engine))
        while True:
            while loop.idle or not self._commands.empty():
                if (command := self._commands.get()) is None:
                    return
                self._handle(loop, command)
            step = Step(0, loop.step(), loop.stepper.load, len(loop.take_aborted()))
            self._report(self._dispatcher.on_step, step)

    def _handle(self, loop, command):
        if isinstance(command, Prepare | Ask):
            result = prepare(self._engine, command)
            self._report(self._dispatcher.on_prepared, PrepareResults(0, [result]))
            if not (result.prepared and command.attempt):
                return
            command = Run(command.job, command.attempt, result.prepared, [], command.priority)
        loop.handle(stage(self._engine, command) if isinstance(command, Run) else command)
