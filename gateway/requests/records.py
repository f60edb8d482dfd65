"""Answers that wait for a retry, and stored responses, within one limit of bytes."""

import asyncio
import secrets
from collections import OrderedDict, defaultdict
from collections.abc import MutableMapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from gateway.quota import Quota
from gateway.scheduler.tenant import Tenant
from shared.errors import ErrorCode, Failure, RequestError

_EVENT_END = b"\n\n"
# A cursor takes this much at a time, so that one that is far behind holds nobody up.
PIECE_BYTES = 64 * 1024


@dataclass(eq=False)
class Cursor:
    position: int = 0
    wants_ids: bool = True
    has_news: asyncio.Event = field(default_factory=asyncio.Event)


class Recording:
    """An event's id is the recording's name and the place where the event ends."""

    def __init__(self) -> None:
        self.head: MutableMapping[str, Any] | None = None  # the ASGI message
        self.refusal: Failure | None = None  # in place of a head
        self.is_stream = False
        self.is_complete = False
        self.cursors: set[Cursor] = set()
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
        for cursor in self.cursors:
            cursor.has_news.set()

    def read(self, cursor: Cursor) -> bytes:
        start = cursor.position - self._discarded
        self._moved.set()
        if not self.is_stream:
            piece = bytes(self._data[start : start + PIECE_BYTES])
            cursor.position += len(piece)
            return piece
        found = self._data.find(_EVENT_END, start + PIECE_BYTES)
        end = None if found < 0 else found + len(_EVENT_END)
        piece = bytes(self._data[start:end])
        if not cursor.wants_ids:
            cursor.position += len(piece)
            return piece
        named = []
        for event in piece.split(_EVENT_END)[:-1]:
            cursor.position += len(event) + len(_EVENT_END)
            named.append(b"id: %b-%d\n%b\n\n" % (self._name.encode(), cursor.position, event))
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

    def leave(self, cursor: Cursor) -> None:
        self.cursors.remove(cursor)
        self._moved.set()

    async def discard_when_read(self) -> None:
        while any(cursor.position < self.length for cursor in self.cursors):
            self._moved.clear()
            await self._moved.wait()
        self._discarded = self.length
        self._data.clear()


# What a record is taken to cost beside its answer.
RECORD_BYTES = 4096


@dataclass(eq=False)
class RequestRecord:
    # Such a record is filled whether or not anyone reads it, and kept until its room is needed.
    is_persistent: ClassVar[bool] = False

    tenant: Tenant
    key: str
    fingerprint: bytes = b""
    recording: Recording = field(default_factory=Recording)
    size: int = 0
    task: asyncio.Task[None] | None = None
    expiry: asyncio.TimerHandle | None = None


class RecordStore:
    def __init__(self, quota: Quota, timeout: float) -> None:
        self._quota = quota
        self._max_bytes = quota.most_for_one()
        self._timeout = timeout
        self._records: dict[str, RequestRecord] = {}
        # These were sent to their end, so they are the least likely to be asked for again.
        self._sent: defaultdict[Tenant, OrderedDict[str, RequestRecord]] = defaultdict(OrderedDict)

    def find(self, key: str, fingerprint: bytes) -> RequestRecord | None:
        record = self._records.get(key)
        if record and record.fingerprint != fingerprint:
            message = "This `Idempotency-Key` was already used for another request."
            raise RequestError(ErrorCode.IDEMPOTENCY_CONFLICT, message)
        return record

    def use(self, key: str) -> RequestRecord | None:
        if (record := self._records.get(key)) and key in self._sent[record.tenant]:
            self._sent[record.tenant].move_to_end(key)
        return record

    def add(self, record: RequestRecord, size: int, instead: str) -> None:
        if size and RECORD_BYTES + size > self._max_bytes:
            message = (
                f"A key may store {self._max_bytes} bytes, and this is more. Send it {instead}."
            )
            raise RequestError(ErrorCode.BODY_TOO_LARGE, message)
        self._records[record.key] = record
        if not self.grow(record, RECORD_BYTES + size):
            raise RequestError(
                ErrorCode.QUEUE_FULL,
                "Answers that are yet to be read leave no room in this key's share of "
                f"--max-idempotency-bytes. Try again later, or {instead}.",
            )

    def holds(self, record: RequestRecord) -> bool:
        return self._records.get(record.key) is record

    def grow(self, record: RequestRecord, size: int) -> bool:
        """If there is no room, the record loses its key, and only clients it has can read on."""
        has_grown = self.try_to_grow(record, size)
        if not has_grown and self.holds(record):
            self.forget(record)
        return has_grown

    def try_to_grow(self, record: RequestRecord, size: int) -> bool:
        if not self.holds(record) or record.size + size > self._max_bytes:
            return False
        while size > 0 and not self._quota.has_room(record.tenant, size):
            if (victim := self._next_to_evict(record.tenant, size)) is None:
                return False
            self.forget(victim)
            if victim is record:
                return False
        record.size += size
        self._quota.add(record.tenant, size)
        return True

    def forget(self, record: RequestRecord) -> None:
        if self.holds(record):
            del self._records[record.key]
            self._sent[record.tenant].pop(record.key, None)
            self._quota.add(record.tenant, -record.size)
        self.cancel_expiry(record)

    def cancel_expiry(self, record: RequestRecord) -> None:
        if record.expiry:
            record.expiry.cancel()
            record.expiry = None

    def on_task_end(self, record: RequestRecord) -> None:
        record.task = None
        if record.is_persistent:
            self.on_reader_gone(record, has_all=False)

    def on_reader_gone(self, record: RequestRecord, has_all: bool) -> None:
        if has_all and self.holds(record):
            self._sent[record.tenant][record.key] = record
        is_settled = record.is_persistent and (
            record.task or record.key in self._sent[record.tenant]
        )
        if record.recording.cursors or is_settled:
            return
        self.cancel_expiry(record)
        if self.holds(record):
            record.expiry = asyncio.get_running_loop().call_later(self._timeout, self._end, record)
        else:
            self._end(record)

    def _next_to_evict(self, tenant: Tenant, size: int) -> RequestRecord | None:
        """Of the key that holds the most, and never of one that holds less than this one would."""
        held = self._quota.held
        owners = [
            owner
            for owner, sent in self._sent.items()
            if sent and (owner is tenant or held[owner] > held[tenant] + size)
        ]
        return (
            next(iter(self._sent[max(owners, key=held.__getitem__)].values())) if owners else None
        )

    def _end(self, record: RequestRecord) -> None:
        if record.is_persistent and self.holds(record):
            self._sent[record.tenant][record.key] = record
            return
        self.forget(record)
        if record.task:
            record.task.cancel()
