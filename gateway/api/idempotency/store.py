"""The answers that wait for a retry, bounded in bytes and in time."""

import asyncio
from collections import OrderedDict
from dataclasses import dataclass, field

from gateway.api.idempotency.recording import Recording
from shared.errors import ErrorCode, RequestError

# What an entry is taken to cost beside its answer.
ENTRY_BYTES = 4096


@dataclass(eq=False)
class Entry:
    key: str
    fingerprint: bytes
    recording: Recording = field(default_factory=Recording)
    size: int = 0
    maker: asyncio.Task[None] | None = None
    expiry: asyncio.TimerHandle | None = None


class KeyStore:
    def __init__(self, max_bytes: int, timeout: float) -> None:
        self._max_bytes = max_bytes
        self._timeout = timeout
        self._bytes = 0
        self._entries: dict[str, Entry] = {}
        # These were sent to their end, so they are the least likely to be asked for again.
        self._sent: OrderedDict[str, Entry] = OrderedDict()

    def find(self, key: str, fingerprint: bytes) -> Entry | None:
        entry = self._entries.get(key)
        if entry and entry.fingerprint != fingerprint:
            message = "This `Idempotency-Key` was already used for another request."
            raise RequestError(ErrorCode.IDEMPOTENCY_CONFLICT, message)
        return entry

    def create(self, key: str, fingerprint: bytes) -> Entry:
        self._entries[key] = entry = Entry(key, fingerprint)
        if not self.grow(entry, ENTRY_BYTES):
            raise RequestError(
                ErrorCode.QUEUE_FULL,
                f"Answers that wait for a retry take up all of {self._max_bytes} bytes. Try again "
                "later, or without an `Idempotency-Key`.",
            )
        return entry

    def holds(self, entry: Entry) -> bool:
        return self._entries.get(entry.key) is entry

    def grow(self, entry: Entry, size: int) -> bool:
        """If there is no room, the entry loses its key, and only clients it has can read on."""
        if not self.holds(entry):
            return False
        while self._bytes + size > self._max_bytes and self._sent:
            self.forget(next(iter(self._sent.values())))
        if self._bytes + size > self._max_bytes:
            self.forget(entry)
            return False
        entry.size += size
        self._bytes += size
        return True

    def forget(self, entry: Entry) -> None:
        if self.holds(entry):
            del self._entries[entry.key]
            self._sent.pop(entry.key, None)
            self._bytes -= entry.size
        self.on_arrival(entry)

    def on_arrival(self, entry: Entry) -> None:
        if entry.expiry:
            entry.expiry.cancel()
            entry.expiry = None

    def on_departure(self, entry: Entry, has_all: bool) -> None:
        if has_all and self.holds(entry):
            self._sent[entry.key] = entry
        if entry.recording.readers:
            return
        if self.holds(entry):
            entry.expiry = asyncio.get_running_loop().call_later(self._timeout, self._end, entry)
        else:
            self._end(entry)

    def _end(self, entry: Entry) -> None:
        self.forget(entry)
        if entry.maker:
            entry.maker.cancel()
