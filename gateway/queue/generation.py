"""The jobs of one request, and the queue of their events."""

import asyncio
from types import TracebackType
from typing import Self

from gateway.queue.dispatcher import Dispatcher
from gateway.queue.events import Accepted, Delta, Event, Failed, Finished
from gateway.queue.job import Job
from shared.errors import Failure, RequestError
from shared.prompts import Prompt
from shared.sampling import Sampling


class Generation:
    """Jobs start when the `with` block is entered, and those left at its end are cancelled.

    The event queue needs no limit of its own: a job emits at most one delta per token.
    """

    def __init__(
        self,
        dispatcher: Dispatcher,
        prompts: list[Prompt],
        sampling: Sampling,
        *,
        n: int,
        streamed: bool,
    ) -> None:
        self.size = len(prompts) * n
        self.prompt_tokens = 0
        self.completion_tokens = 0
        self._dispatcher = dispatcher
        self._prompts = prompts
        self._sampling = sampling
        self._n = n
        self._events: asyncio.Queue[Event] = asyncio.Queue()
        self._jobs = [Job(index, self._events.put_nowait, streamed) for index in range(self.size)]
        self._unaccepted = self._unfinished = self.size
        self._unread: list[Delta | Finished] = []
        self._failure: Failure | None = None

    def __enter__(self) -> Self:
        self._dispatcher.require_room(self.size)
        for place, prompt in enumerate(self._prompts):
            jobs = self._jobs[place * self._n : (place + 1) * self._n]
            self._dispatcher.submit(prompt, self._sampling, jobs)
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._unfinished:
            self._dispatcher.cancel(self._jobs)

    def abandon(self, failure: Failure) -> None:
        """Stop the jobs now, whatever the reader is waiting for."""
        self._dispatcher.cancel(self._jobs)
        self._events.put_nowait(Failed(failure))

    @property
    def done(self) -> bool:
        return not self._unfinished and not self._unread

    async def accepted(self) -> None:
        """Return once every prompt is prepared. After this, no error is the client's fault."""
        while self._unaccepted:
            await self._take_events()

    async def read(self) -> list[Delta | Finished]:
        """All that has happened since the last read. A failure is raised after what preceded it."""
        while not self._unread:
            await self._take_events()
        events, self._unread = self._unread, []
        return events

    async def _take_events(self) -> None:
        if failure := self._failure:
            raise RequestError(failure.code, failure.message, failure.param)
        self._note(await self._events.get())
        while not self._events.empty() and not self._failure:
            self._note(self._events.get_nowait())

    def _note(self, event: Event) -> None:
        match event:
            case Delta():
                self._unread.append(event)
            case Accepted():
                self._unaccepted -= 1
                if event.index % self._n == 0:
                    self.prompt_tokens += event.prompt_tokens
            case Finished():
                self._unfinished -= 1
                self.completion_tokens += event.completion_tokens
                self._unread.append(event)
            case Failed():
                self._failure = event.failure
