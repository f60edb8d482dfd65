"""One front, from its start until its end."""

import asyncio
import os
import socket
from collections.abc import Awaitable, Callable
from typing import Any, Protocol

from gateway.scheduler.residency import Demand
from gateway.supervisor import messages
from gateway.supervisor.folders import PrivateFolder
from gateway.supervisor.pool import Plan, Pool
from gateway.supervisor.process import ChildProcess
from gateway.supervisor.sessions import Sessions
from gateway.telemetry.logs import child_log_descriptors
from shared.errors import StartError
from shared.frames import Frames

TICK_SECONDS = 0.1
START_SECONDS = 60


class FrontProcess(Protocol):
    pid: int
    exit: asyncio.Future[int]

    @property
    def ending(self) -> str: ...

    async def stop(self, gently: bool) -> None: ...


# It takes the front's end of the supervisor's socket, and the socket for clients.
Launcher = Callable[[socket.socket, socket.socket], Awaitable[FrontProcess]]


async def launch_process(control: socket.socket, listener: socket.socket) -> ChildProcess:
    with child_log_descriptors() as for_log:
        descriptors = [control.fileno(), listener.fileno(), *for_log]
        return await ChildProcess.start("gateway.front", descriptors, dict(os.environ), "headrace")


class Front:
    def __init__(
        self,
        launch: messages.Launch,
        start: Callable[[socket.socket], Awaitable[FrontProcess]],
        on_message: Callable[["Front", messages.FromFront], None],
    ) -> None:
        self.number = launch.number
        self.pid = 0
        self.status = messages.FrontStatus()
        self.wanted: messages.Wanted | None = None
        self.refusal: str | None = None  # why it cannot start
        self.folder: str | None = None  # once it has been activated
        self._on_message = on_message
        self._sessions: dict[str, Sessions] = {}  # by model
        self._demands: dict[str, Demand] = {}  # likewise
        self._sent: dict[type, object] = {}
        self._frames: Frames[messages.FromFront, messages.Launch | messages.ToFront] | None = None
        self._silent_seconds = 0.0
        self._stopping: asyncio.Future[None] = asyncio.Future()
        # Its result says how the front ended.
        self.life = asyncio.create_task(self._live(launch, start))

    @property
    def pools(self) -> list[Pool]:
        """Those that it needs."""
        return [sessions.pool for sessions in self._sessions.values()]

    @property
    def is_attached(self) -> bool:
        return all(sessions.are_answered for sessions in self._sessions.values())

    def demand_for(self, pool: Pool) -> Demand:
        return self._demands.get(pool.name, Demand.NONE) if pool in self.pools else Demand.NONE

    def send(self, message: messages.ToFront) -> None:
        if self._frames:
            self._frames.send(message)

    def send_if_changed(self, message: messages.ToFront) -> None:
        if self._sent.get(type(message)) != message:
            self._sent[type(message)] = message
            self.send(message)

    async def until(self, condition: Callable[[], object]) -> None:
        """Raises `StartError` if the front ends first."""
        while not condition():
            if self.life.done():
                raise StartError(self.life.result())
            await asyncio.wait([self.life], timeout=0.005)

    def stop(self) -> None:
        if not self._stopping.done():
            self._stopping.set_result(None)

    def use(self, plan: Plan, folder: PrivateFolder) -> None:
        if not self.life.done():
            self._sessions = {name: Sessions(self.number, p, folder) for name, p in plan.items()}
            self.update_sessions()

    def update_sessions(self) -> None:
        if self._sessions:
            self.send_if_changed(messages.Pools({n: s.update() for n, s in self._sessions.items()}))

    async def _live(
        self, launch: messages.Launch, start: Callable[[socket.socket], Awaitable[FrontProcess]]
    ) -> str:
        try:
            ours, theirs = socket.socketpair()
            with theirs:
                self._frames = await Frames.on(ours, messages.FromFront)
                process = await start(theirs)
        except OSError as error:
            if self._frames:
                self._frames.close()
            return f"cannot start a front process: {error}"
        self.pid = process.pid
        self._frames.send(launch)
        reading = asyncio.create_task(self._read())
        try:
            ending = await self._watch(process, reading)
        finally:
            await process.stop(gently=False)
            await asyncio.wait([reading], timeout=1)
            self._frames.close()
            for name in list(self._sessions):
                self._sessions.pop(name).close()
        if isinstance(process, ChildProcess) and process.output and not self.wanted:
            ending += f": {process.output.last_line}" if process.output.last_line else ""
        return self.refusal or f"the front process {process.pid} {ending}"

    async def _watch(self, process: FrontProcess, reading: asyncio.Task[None]) -> str:
        """Ticks are counted, as a clock would also count the time that this process was held up."""
        ends: list[asyncio.Future[Any]] = [process.exit, self._stopping]
        while True:
            await asyncio.wait(ends, timeout=TICK_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            if process.exit.done():
                return process.ending
            if self._stopping.done():
                return "was stopped"
            if reading.done() and (error := reading.exception()):
                return f"said what this supervisor cannot read ({error})"
            self._silent_seconds += TICK_SECONDS
            limit = self.wanted.stall_timeout if self.wanted else START_SECONDS
            if self._silent_seconds >= limit:
                return f"did not answer for {limit:g} s"

    async def _read(self) -> None:
        assert self._frames
        while message := await self._frames.receive():
            self._silent_seconds = 0
            match message:
                case messages.Wanted():
                    self.wanted = message
                case messages.CannotStart():
                    self.refusal = message.reason
                case messages.FrontStatus():
                    self.status = message
                case messages.Uses():
                    self._demands = message.demands
                    for name, sessions in list(self._sessions.items()):
                        sessions.note_uses(message.sessions)
                        if name not in message.models:
                            self.send(messages.Pools({name: self._sessions.pop(name).close()}))
            self._on_message(self, message)
