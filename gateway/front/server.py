"""One front's life: ready, then serving, and then either draining after a reload or stopping."""

import asyncio
import contextlib
import itertools
import socket
from collections.abc import Coroutine
from functools import partial
from pathlib import Path
from typing import Any

from gateway import log
from gateway.api.app import create_app
from gateway.api.core.recorded import revive
from gateway.api.middleware.forwarding import take_forwarded
from gateway.config.schema import ServerConfig
from gateway.front.added_models import AddedModels
from gateway.front.announce import announce
from gateway.front.handover import Handover
from gateway.front.wanted import wanted_by
from gateway.front.workers import Workers
from gateway.http.connections import Connections
from gateway.http.garbage import collect_garbage
from gateway.http.listener import BACKLOG, Listener
from gateway.http.tls import Tls
from gateway.scheduler.job import number_jobs_for
from gateway.storage.files import on_disk
from gateway.supervisor import messages
from gateway.supervisor.client import SupervisorClient
from shared.errors import ErrorCode, Failure, RequestError, StartError
from shared.frames import Frames

TICK_SECONDS = 0.1
TICKS_PER_HEARTBEAT = 5
# The time that clients get to read their last error before the connections are dropped.
LAST_REPLY_SECONDS = 2

_SHUTTING_DOWN = Failure(ErrorCode.SHUTTING_DOWN, "The server is shutting down.")
_TOO_LONG = Failure(
    ErrorCode.SHUTTING_DOWN, "The server was reloaded, and this answer outlasted --reload-timeout."
)

SupervisorFrames = Frames[messages.Launch | messages.ToFront, messages.FromFront]


class FrontServer:
    def __init__(
        self,
        config: ServerConfig,
        launch: messages.Launch,
        frames: SupervisorFrames,
        listener: socket.socket,
        private_store: Path | None = None,
        added: AddedModels | None = None,
    ) -> None:
        """With a `private_store` for its batches, it serves only this process, and shows no URL."""
        number_jobs_for(launch.number)
        self._config, network = config, config.network
        self._launch = launch
        self._added = added or AddedModels(None, {})
        self._frames = frames
        self._is_private = private_store is not None
        self._tls = Tls(config.tls) if config.tls.ssl_certfile else None
        self._listener = Listener(
            network.host, network.port, network.uds, bool(self._tls), listener
        )
        self._supervisor = supervisor = SupervisorClient(launch.number, frames.send)
        self._app, self.state = create_app(
            config, supervisor, launch.databases, self._listener.is_loopback, private_store
        )
        self._connections = Connections(self._app, network.send_timeout)
        self._handover = Handover(self.state)
        self._forwarded: asyncio.Server | None = None
        self._is_active = self._has_been_active = False
        self._tasks: set[asyncio.Task[Any]] = set()
        self._end: asyncio.Future[Failure] = asyncio.Future()  # what open requests are then told

    async def run(self) -> None:
        """Until its work is done, or its supervisor is gone. Raises `StartError`."""
        state = self.state
        async with contextlib.AsyncExitStack() as stack:
            # If a replay did not start, the server would have no front.
            await state.keys.open(refuses_clashes=not self._launch.is_replay)
            stack.push_async_callback(state.keys.close)
            await state.adapters.read(bool(self._added.edit) or not self._launch.is_replay)
            await state.ledger.open()
            stack.push_async_callback(state.ledger.close)
            try:
                await state.records.database.open()
            except RequestError as error:
                raise StartError(f"{self._launch.databases.records}: {error}") from None
            stack.push_async_callback(state.records.database.close)
            stack.push_async_callback(state.batches.close)
            if self._launch.is_first:
                await state.batches.resume()
            self._workers = Workers(state.models, self._frames.send, self._fail)
            stack.callback(self._workers.close)
            self._frames.send(wanted_by(state, self._launch.files))
            following = state.keys.follow(is_quiet=lambda: self._supervisor.is_released)
            committing = state.ledger.keep_committing()
            for work in (self._obey(), self._tick(), following, committing, collect_garbage()):
                self._run_beside(work)
            try:
                await self._close(await self._end)
            finally:
                for task in self._tasks:
                    task.cancel()

    async def _obey(self) -> None:
        while message := await self._frames.receive():
            match message:
                case messages.Pools():
                    self._workers.update(message)
                case messages.Incoming():
                    self._supervisor.incoming = message.progress
                case messages.Predecessors():
                    self._handover.note_predecessors(message)
                case messages.Counted():
                    self._handover.inherit(message.increments)
                case messages.Activate():
                    await self._activate(message)
                case messages.Release():
                    self._run_beside(self._release())
                case messages.Successor():
                    self._supervisor.successor = message.address
                case messages.Reloaded():
                    self._supervisor.on_reloaded(message)
                case messages.Notice():
                    self._supervisor.on_notice.get(message.topic, bool)(message.subject)
                case messages.Stop():
                    self._run_beside(self._stop(message.is_urgent))
        self._finish(_SHUTTING_DOWN)

    async def _activate(self, order: messages.Activate) -> None:
        state, connections = self.state, self._connections
        with contextlib.suppress(RequestError):  # `follow` reports it
            await state.keys.catch_up()
        await self._take_over_models()
        self._handover.restore(order.counters, order.state)
        for served in state.models:
            if served.weight_sync:
                served.weight_sync.on_change = self._report
        if self._launch.is_first:
            listener = None if self._is_private else self._listener
            self._run_beside(announce(listener, state))
        else:
            self._run_beside(self._resume_batches())
        self._run_beside(state.records.maintain(partial(revive, state)))
        if self._tls:
            self._run_beside(self._tls.refresh())
        forwarded = take_forwarded(partial(connections.run_counted, self._app))
        with contextlib.suppress(OSError):  # only requests on old connections need it
            self._forwarded = await asyncio.start_unix_server(
                forwarded, order.address, backlog=BACKLOG
            )
        await connections.start(self._listener.socket, self._tls)
        self._is_active = self._has_been_active = True
        self._report()

    async def _take_over_models(self) -> None:
        """The front before this one could change adapters until it was released."""
        adapters, edit = self.state.adapters, self._added.edit
        try:
            await on_disk(self._added.store)
            await adapters.read()
            if edit and edit.remove:
                await adapters.unload_those_of(edit.remove)
        except (RequestError, StartError) as error:
            log.error("The added models and adapters may not outlast this front. %s", error)
        self._run_beside(adapters.keep_sweeping())

    async def _resume_batches(self) -> None:
        try:
            await self.state.batches.resume()
        except StartError as error:  # the server is running, and has other work
            log.error("No files or batches can be served from %s", error)

    async def _release(self) -> None:
        state = self.state
        for served in state.models:
            if served.weight_sync:
                await served.weight_sync.release()
        async with state.adapters.storing:
            self._supervisor.is_released, self._is_active = True, False
        self._connections.stop_accepting()
        if self._forwarded:
            self._forwarded.close()
        self._workers.begin_draining()
        self._report()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds := self._config.network.reload_timeout):
                await asyncio.gather(self._hand_over_batches(), self._connections.drain(seconds))
                while state.records.running:  # noqa: ASYNC110
                    await asyncio.sleep(TICK_SECONDS)
        self._finish(_TOO_LONG)

    async def _hand_over_batches(self) -> None:
        await self.state.batches.hand_over()
        self._report()

    async def _stop(self, is_urgent: bool) -> None:
        if not is_urgent:
            for served in self.state.models:
                served.dispatcher.refuse_new(_SHUTTING_DOWN)
            if not self._is_private and self._is_active:
                log.info("Stopping, after %d open requests", self._connections.open_requests)
            self._supervisor.is_stopping = True
            await self._connections.wait_until_idle(self._config.network.shutdown_timeout)
        self._finish(_SHUTTING_DOWN)

    async def _close(self, failure: Failure) -> None:
        self._connections.stop_accepting()
        self._supervisor.is_stopping = True
        for served in self.state.models:
            served.dispatcher.refuse_new(failure)
        await self.state.records.close(failure)
        for served in self.state.models:
            served.dispatcher.end_all(failure)
        await self._connections.wait_until_idle(LAST_REPLY_SECONDS)
        await self._connections.close()
        if self._forwarded:
            self._forwarded.close()
        self._report()

    async def _tick(self) -> None:
        for count in itertools.count():
            await asyncio.sleep(TICK_SECONDS)
            recorders = self.state.records.running.values() if self._supervisor.is_released else ()
            self._workers.tick(TICK_SECONDS, {recorder.about.model for recorder in recorders})
            if self._supervisor.is_released or count % TICKS_PER_HEARTBEAT == 0:
                self._report()

    def _report(self) -> None:
        has_state = self._has_been_active
        self._frames.send(
            self._handover.status(self._is_active) if has_state else messages.FrontStatus()
        )

    def _run_beside(self, work: Coroutine[None, None, object]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._on_task_done)

    def _on_task_done(self, task: asyncio.Task[Any]) -> None:
        self._tasks.remove(task)
        if not task.cancelled() and (error := task.exception()):
            self._fail(error)

    def _fail(self, error: BaseException) -> None:
        """The supervisor starts another front."""
        if not self._end.done():
            self._end.set_exception(error)

    def _finish(self, failure: Failure) -> None:
        if not self._end.done():
            self._end.set_result(failure)
