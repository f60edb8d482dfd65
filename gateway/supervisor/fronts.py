"""The fronts of a server: the one that accepts connections, and those that drain after a reload."""

import asyncio
import contextlib
import itertools
import secrets
import socket
from collections import Counter
from collections.abc import Callable

from gateway import log
from gateway.supervisor import messages
from gateway.supervisor.folders import PrivateFolder
from gateway.supervisor.front import Front, Launcher
from gateway.supervisor.pool import Pool
from gateway.telemetry.logs import dropped_lines
from shared.control import CONTROL_VERSION
from shared.errors import StartError

# A frozen worker never answers, and must not hold a new front back.
ATTACH_SECONDS = 1


class Fronts:
    def __init__(
        self,
        launch: Launcher,
        listener: socket.socket,
        folder: PrivateFolder,
        on_message: Callable[[Front, messages.FromFront], None],
        on_end: Callable[[], None],
    ) -> None:
        self.all: list[Front] = []  # that have not ended, oldest first
        self.current: Front | None = None  # it may have ended
        self.draining: list[Front] = []
        self._launch = lambda control: launch(control, listener)
        self._folder = folder
        self._on_message = on_message
        self._on_end = on_end
        # Stored records name their front, so a later server must not use the same numbers.
        self._numbers = itertools.count(1 + secrets.randbelow(2**22))
        self._state = b""  # of the last front that served
        self._counters: dict[str, float] = {}  # of all fronts together

    def draining_pools(self) -> list[Pool]:
        return [pool for front in self.draining for pool in front.pools]

    async def start(
        self,
        arguments: list[str],
        databases: messages.Databases,
        files: dict[str, str],
        edit: bytes = b"",
    ) -> Front:
        """Gives it once it has said what it wants. Raises `StartError` if it cannot."""
        number, is_first = next(self._numbers), self.current is None
        launch = messages.Launch(
            CONTROL_VERSION, number, is_first, arguments, files, databases, bool(files), edit
        )
        self.all.append(front := Front(launch, self._launch, self._take))
        front.life.add_done_callback(lambda _: self._forget(front))
        await front.until(lambda: front.wanted)
        return front

    async def switch_to(self, new: Front) -> None:
        """Connections wait in the socket while neither front accepts them."""
        try:
            folder = self._folder.add()
        except OSError as error:
            new.stop()
            raise StartError(f"cannot make a temporary folder: {error}") from None
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(new.until(lambda: new.is_attached), ATTACH_SECONDS)
        if (old := self.current) and old in self.all:
            old.send(messages.Release())
            with contextlib.suppress(StartError):
                await old.until(lambda: not old.status.is_active)
                self.draining += [old] * (old in self.all)
        self.current, new.folder = new, folder
        self.share()
        new.send(messages.Activate(self._state, address := f"{new.folder}/http", self._counters))
        with contextlib.suppress(StartError):  # another is started in its place
            await new.until(lambda: new.status.is_active)
        for front in self.draining:
            front.send(messages.Successor(address))

    def share(self) -> None:
        """Tell each front of those before it."""
        numbers, gauges = list[int](), Counter[str]()
        for front in self.draining:
            front.send_if_changed(messages.Predecessors(list(numbers), dict(gauges)))
            numbers.append(front.number)
            gauges.update(front.status.gauges)
        if self.current:
            self.current.send_if_changed(
                messages.Predecessors(numbers, dict(gauges), dropped_lines())
            )

    def _take(self, front: Front, message: messages.FromFront) -> None:
        earlier = [other for other in self.draining if other.number < front.number]
        match message:
            case messages.FrontStatus():
                if front is self.current and message.state:
                    self._state = message.state
                self._count(front, message.increments)
                self.share()
            case messages.Notice():
                for other in earlier:
                    other.send(message)
            case messages.EndPredecessors():
                for other in earlier:
                    other.send(messages.Stop(is_urgent=True))
            case _:
                self._on_message(front, message)

    def _count(self, front: Front, increments: dict[str, float]) -> None:
        for name, more in increments.items():
            if total := self._counters.pop(name, 0) + more:
                self._counters[name] = total
        if increments and self.current and front is not self.current:
            self.current.send(messages.Counted(increments))

    def _forget(self, front: Front) -> None:
        self.all.remove(front)
        if front.folder:
            self._folder.remove(front.folder)
        if front in self.draining:
            self.draining.remove(front)
            log.info("The front from before a reload has gone: %s", front.life.result())
        self.share()
        self._on_end()
