"""Answers that wait for a retry, and stored responses, within one limit of bytes."""

import asyncio
from collections import OrderedDict, defaultdict
from dataclasses import dataclass, field
from typing import ClassVar

from gateway.api.idempotency.recording import Recording
from gateway.queue.tenant import Tenant
from gateway.quota import Quota
from shared.errors import ErrorCode, RequestError

# What an entry is taken to cost beside its answer.
ENTRY_BYTES = 4096


@dataclass(eq=False)
class Entry:
    # Such a one is made whether or not anyone reads it, and then kept until its room is needed.
    is_lasting: ClassVar[bool] = False

    tenant: Tenant
    key: str
    fingerprint: bytes = b""
    recording: Recording = field(default_factory=Recording)
    size: int = 0
    maker: asyncio.Task[None] | None = None
    expiry: asyncio.TimerHandle | None = None


class AnswerStore:
    def __init__(self, quota: Quota, timeout: float) -> None:
        self._quota = quota
        self._max_bytes = quota.most_for_one()
        self._timeout = timeout
        self._entries: dict[str, Entry] = {}
        # These were sent to their end, so they are the least likely to be asked for again.
        self._sent: defaultdict[Tenant, OrderedDict[str, Entry]] = defaultdict(OrderedDict)

    def find(self, key: str, fingerprint: bytes) -> Entry | None:
        entry = self._entries.get(key)
        if entry and entry.fingerprint != fingerprint:
            message = "This `Idempotency-Key` was already used for another request."
            raise RequestError(ErrorCode.IDEMPOTENCY_CONFLICT, message)
        return entry

    def use(self, key: str) -> Entry | None:
        if (entry := self._entries.get(key)) and key in self._sent[entry.tenant]:
            self._sent[entry.tenant].move_to_end(key)
        return entry

    def add(self, entry: Entry, size: int, instead: str) -> None:
        if size and ENTRY_BYTES + size > self._max_bytes:
            message = (
                f"A key may store {self._max_bytes} bytes, and this is more. Send it {instead}."
            )
            raise RequestError(ErrorCode.BODY_TOO_LARGE, message)
        self._entries[entry.key] = entry
        if not self.grow(entry, ENTRY_BYTES + size):
            raise RequestError(
                ErrorCode.QUEUE_FULL,
                "Answers that are yet to be read leave no room in this key's share of "
                f"--max-idempotency-bytes. Try again later, or {instead}.",
            )

    def holds(self, entry: Entry) -> bool:
        return self._entries.get(entry.key) is entry

    def grow(self, entry: Entry, size: int) -> bool:
        """If there is no room, the entry loses its key, and only clients it has can read on."""
        has_grown = self.try_to_grow(entry, size)
        if not has_grown and self.holds(entry):
            self.forget(entry)
        return has_grown

    def try_to_grow(self, entry: Entry, size: int) -> bool:
        if not self.holds(entry) or entry.size + size > self._max_bytes:
            return False
        while size > 0 and not self._quota.has_room(entry.tenant, size):
            if (victim := self._next_to_evict(entry.tenant, size)) is None:
                return False
            self.forget(victim)
            if victim is entry:
                return False
        entry.size += size
        self._quota.add(entry.tenant, size)
        return True

    def forget(self, entry: Entry) -> None:
        if self.holds(entry):
            del self._entries[entry.key]
            self._sent[entry.tenant].pop(entry.key, None)
            self._quota.add(entry.tenant, -entry.size)
        self.on_arrival(entry)

    def on_arrival(self, entry: Entry) -> None:
        if entry.expiry:
            entry.expiry.cancel()
            entry.expiry = None

    def on_made(self, entry: Entry) -> None:
        entry.maker = None
        if entry.is_lasting:
            self.on_departure(entry, has_all=False)

    def on_departure(self, entry: Entry, has_all: bool) -> None:
        if has_all and self.holds(entry):
            self._sent[entry.tenant][entry.key] = entry
        is_settled = entry.is_lasting and (entry.maker or entry.key in self._sent[entry.tenant])
        if entry.recording.readers or is_settled:
            return
        self.on_arrival(entry)
        if self.holds(entry):
            entry.expiry = asyncio.get_running_loop().call_later(self._timeout, self._end, entry)
        else:
            self._end(entry)

    def _next_to_evict(self, tenant: Tenant, size: int) -> Entry | None:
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

    def _end(self, entry: Entry) -> None:
        if entry.is_lasting and self.holds(entry):
            self._sent[entry.tenant][entry.key] = entry
            return
        self.forget(entry)
        if entry.maker:
            entry.maker.cancel()
