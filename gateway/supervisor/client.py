"""What the parts of a front can ask of its supervisor, and know of the other fronts."""

import asyncio
import itertools
from collections.abc import Callable

from msgspec.structs import replace

from gateway.supervisor.messages import (
    EndPredecessors,
    FromFront,
    Notice,
    Predecessors,
    Reload,
    Reloaded,
    RestartReceiver,
    SetLoaded,
)

POLL_SECONDS = 0.02


class SupervisorClient:
    def __init__(self, front: int, send: Callable[[FromFront], None]) -> None:
        self.front = front  # this one's number
        self.predecessors = Predecessors()
        self.incoming: dict[str, str] = {}  # the progress of models that a reload is adding
        self.is_released = False  # a newer front takes all new requests
        self.is_stopping = False
        self.successor: str | None = None  # that front's address
        self.on_notice: dict[str, Callable[[str], object]] = {}  # by topic
        self.send = send
        self._ids = itertools.count()
        self._reloads: dict[int, asyncio.Future[Reloaded]] = {}

    async def ask(self, request: Reload | RestartReceiver | SetLoaded) -> Reloaded:
        self._reloads[number := next(self._ids)] = outcome = asyncio.Future[Reloaded]()
        self.send(replace(request, id=number))
        return await asyncio.shield(outcome)

    def on_reloaded(self, outcome: Reloaded) -> None:
        self._reloads.pop(outcome.id).set_result(outcome)

    def tell_predecessors(self, topic: str, subject: str) -> None:
        if self.predecessors.draining:
            self.send(Notice(topic, subject))

    def end_predecessors(self) -> None:
        self.send(EndPredecessors())

    def held_by_predecessors(self, gauge: str) -> int:
        return self.predecessors.gauges.get(gauge, 0)

    async def until_predecessors_free(self, gauge: str) -> None:
        while self.held_by_predecessors(gauge):  # noqa: ASYNC110
            await asyncio.sleep(POLL_SECONDS)
