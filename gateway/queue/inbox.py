"""One request's queue of events."""

import asyncio

from gateway.queue.events import Event


class Inbox:
    """It has one reader, which takes all there is, so it costs far less than an `asyncio.Queue`.

    It needs no limit of its own: a job emits at most one delta per token.
    """

    __slots__ = ("_events", "_reader")

    def __init__(self) -> None:
        self._events: list[Event] = []
        self._reader: asyncio.Future[None] | None = None

    def put(self, event: Event) -> None:
        self._events.append(event)
        if reader := self._reader:
            self._reader = None
            if not reader.cancelled():
                reader.set_result(None)

    async def take_all(self) -> list[Event]:
        if not self._events:
            self._reader = asyncio.get_running_loop().create_future()
            await self._reader
        events, self._events = self._events, []
        return events
