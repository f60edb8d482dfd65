"""Reads a record from its start as a reply would read a generation, whichever front runs it."""

import asyncio
import contextlib
from collections import deque
from typing import Protocol, Self

from gateway.requests.records.recorder import decode_entry
from gateway.requests.records.store import POLL_SECONDS, RecordStore
from gateway.scheduler.events import Delta
from shared.errors import ErrorCode, Failure, RequestError

# A reader that is far behind must hold nobody up.
ENTRIES_PER_TURN = 32

_GONE = Failure(ErrorCode.STREAM_GONE, "This server no longer holds the rest of this answer.")


class CutOffError(Exception):
    """A background response goes on in a later front, so its reader must hear of no failure."""


class Facts(Protocol):
    """What an encoder knows of its request."""

    ended_at: int | None

    @property
    def prompt_tokens(self) -> int: ...


class Cursor:
    def __init__(
        self, store: RecordStore, record: str, facts: Facts, is_buffered: bool = False
    ) -> None:
        self.record = record
        self.is_buffered = is_buffered
        self.done = False
        self.position = 0  # how many entries it has read
        self.has_broken_off = False  # with a failure that is no entry of the record
        self._store = store
        self._facts = facts
        self._recorder = store.running.get(record)
        self._fetched: deque[bytes] = deque()
        self._has_news = asyncio.Event()
        self._failure: Failure | None = None

    def __enter__(self) -> Self:
        self._store.being_read[self.record] += 1
        if self._recorder:
            self._recorder.readers.add(self._has_news)
        return self

    def __exit__(self, *_: object) -> None:
        store = self._store
        store.being_read[self.record] -= 1
        if not store.being_read[self.record]:
            del store.being_read[self.record]
            store.note_read(self.record, has_all=self.done)
        if self._recorder:
            self._recorder.readers.remove(self._has_news)
            self._recorder.on_reader_gone()

    @property
    def can_be_resumed(self) -> bool:
        return not (self._recorder and self._recorder.is_lost)

    def stream(self) -> None:
        """The record has its outputs as they were first read."""

    def cancel(self, failure: Failure) -> None:
        """It stops only this reader."""
        self._failure = failure
        self._has_news.set()

    def count_sent(self, deltas: list[Delta]) -> None:
        """The recorder has counted them."""

    async def accepted(self) -> None:
        """Only an accepted request has a record."""

    async def is_behind(self) -> bool:
        """Whether the record already has another entry."""
        if self._recorder:
            return self.position < len(self._recorder.entries)
        if not self._fetched:
            found = await self._store.database.run(lambda t: t.entries(self.record, self.position))
            self._fetched += found or ()
            if found is None:
                self._failure = self._failure or _GONE
        return bool(self._fetched)

    async def read(self) -> list[Delta]:
        if self.position % ENTRIES_PER_TURN == ENTRIES_PER_TURN - 1:
            await asyncio.sleep(0)
        while not await self.is_behind() or self._failure:
            await self._wait()
        recorder = self._recorder
        entry = decode_entry(
            recorder.entries[self.position] if recorder else self._fetched.popleft()
        )
        self.position += 1
        self._facts.ended_at = entry.ended_at
        if entry.failure:
            raise RequestError.of(entry.failure)
        self.done = entry.ended_at is not None
        return [Delta(index, output) for index, output in entry.outputs]

    async def read_to_end(self) -> list[Delta]:
        deltas = []
        while not self.done:
            deltas += await self.read()
        return deltas

    async def _wait(self) -> None:
        recorder = self._recorder
        if failure := self._failure or (recorder and recorder.interruption):
            self.has_broken_off = True
            if recorder and recorder.interruption and recorder.about.keeps_entries:
                raise CutOffError
            raise RequestError.of(failure)
        self._has_news.clear()
        if recorder:
            await self._has_news.wait()
            return
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._has_news.wait(), POLL_SECONDS)
