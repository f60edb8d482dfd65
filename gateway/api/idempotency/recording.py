"""A reply as it is made, for any number of clients to read from any place."""

import asyncio
import secrets
from dataclasses import dataclass, field

from starlette.types import Message

from shared.errors import Failure

_EVENT_END = b"\n\n"
# Readers take this much at a time, so that one who is far behind holds nobody up.
PIECE_BYTES = 64 * 1024


@dataclass(eq=False)
class Reader:
    position: int = 0
    wants_ids: bool = True
    has_news: asyncio.Event = field(default_factory=asyncio.Event)


class Recording:
    """An event's id is the recording's name and the place where the event ends."""

    def __init__(self) -> None:
        self.head: Message | None = None
        self.refusal: Failure | None = None  # in place of a head
        self.is_stream = False
        self.is_complete = False
        self.readers: set[Reader] = set()
        self._name = secrets.token_hex(6)
        self._data = bytearray()
        self._discarded = 0
        self._moved = asyncio.Event()

    @property
    def length(self) -> int:
        return self._discarded + len(self._data)

    def write(self, data: bytes, is_last: bool) -> None:
        self._data += data
        self.is_complete = is_last
        for reader in self.readers:
            reader.has_news.set()

    def read(self, reader: Reader) -> bytes:
        start = reader.position - self._discarded
        self._moved.set()
        if not self.is_stream:
            piece = bytes(self._data[start : start + PIECE_BYTES])
            reader.position += len(piece)
            return piece
        found = self._data.find(_EVENT_END, start + PIECE_BYTES)
        end = None if found < 0 else found + len(_EVENT_END)
        piece = bytes(self._data[start:end])
        if not reader.wants_ids:
            reader.position += len(piece)
            return piece
        named = []
        for event in piece.split(_EVENT_END)[:-1]:
            reader.position += len(event) + len(_EVENT_END)
            named.append(b"id: %b-%d\n%b\n\n" % (self._name.encode(), reader.position, event))
        return b"".join(named)

    def position_after(self, event_id: str) -> int | None:
        name, _, place = event_id.partition("-")
        if name != self._name or not place.isdecimal() or len(place) > 18:
            return None
        position = int(place)
        is_an_end = position <= self.length and self._data.endswith(_EVENT_END, 0, position)
        return position if is_an_end else None

    def position_after_text(self, text: bytes) -> int | None:
        found = self._data.find(text)
        return None if found < 0 else found + len(text)

    def leave(self, reader: Reader) -> None:
        self.readers.remove(reader)
        self._moved.set()

    async def discard_when_read(self) -> None:
        while any(reader.position < self.length for reader in self.readers):
            self._moved.clear()
            await self._moved.wait()
        self._discarded = self.length
        self._data.clear()
