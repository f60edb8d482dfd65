"""Writes one running request's outputs into its record. Readers get each only after its commit."""

import asyncio
import contextlib
import time
from collections.abc import Callable

import msgspec

from gateway import log
from gateway.requests.generation import ChoiceProgress, Generation
from gateway.storage.group_commit import GroupCommit
from gateway.storage.record_schema import Entry, NewRecord, Part
from gateway.storage.record_table import ENTRY_BYTES, NoRoomError, RecordTable
from shared.errors import ErrorCode, Failure, RequestError, failure_of

# Room is taken ahead of need, in steps, and the first is part of what every record costs.
ROOM_STEP_BYTES = 2048
RETRY_SECONDS = 1

CANCELLED = Failure(ErrorCode.CLIENT_LEFT, "The response was cancelled.")
NO_ROOM = Failure(ErrorCode.STORAGE_FULL, "The store of responses had no room for the output.")

# From a stored response's head and all its entries, the parts that it keeps.
Conclude = Callable[[bytes, list[Entry]], dict[Part, bytes]]

_encode = msgspec.msgpack.Encoder().encode
decode_entry = msgspec.msgpack.Decoder(Entry).decode


class Recorder:
    def __init__(self, new: NewRecord, database: GroupCommit, conclude: Conclude) -> None:
        self.id, self.about = new.id, new.about
        self.entries: list[bytes] = []  # that readers may have
        self.readers: set[asyncio.Event] = set()
        self.is_lost = False  # it outgrew its room, so only the readers that it has can go on
        self.interruption: Failure | None = None  # this front has stopped, and another may go on
        self.cancellation: Failure | None = None
        self._head = new.parts.get(Part.HEAD)
        # A stored response whose client must stay is written only at its end.
        self._writes_entries = Part.REQUEST in new.parts
        self._database = database
        self._conclude = conclude
        self._generation: Generation | None = None
        self._count_end: Callable[[Failure | None], None] | None = None
        self._epochs: dict[int, str] = {}  # by choice, as they are recorded
        self._size, self._room = 0, ROOM_STEP_BYTES

    def progress(self) -> dict[int, ChoiceProgress]:
        choices: dict[int, ChoiceProgress] = {}
        for entry in map(decode_entry, self.entries):
            for index, epoch in entry.epochs.items():
                choices.setdefault(index, ChoiceProgress(epoch)).weights_epoch = epoch
            for index, output in entry.outputs:
                if not choices[index].token_ids:
                    choices[index].cached_tokens = output.cached_tokens
                choices[index].token_ids += output.token_ids
                choices[index].has_ended |= output.finish is not None
        self._epochs = {index: choice.weights_epoch for index, choice in choices.items()}
        return choices

    def cancel(self, failure: Failure = CANCELLED) -> None:
        self.cancellation = self.cancellation or failure
        if self._generation:
            self._generation.cancel(failure)

    def interrupt(self, failure: Failure) -> bool:
        """False if it cannot be resumed, and so has been cancelled."""
        if self._writes_entries and not self.cancellation:
            self.interruption = failure
            self._wake_readers()
        else:
            self.cancel(failure)
        return self.interruption is not None

    def on_reader_gone(self) -> None:
        if self.readers:
            return
        if self.is_lost:
            self.cancel(NO_ROOM)
        elif not self._writes_entries:
            self.cancel()

    async def record(self, generation: Generation) -> Entry:
        """Until the generation's end. Gives the last entry, which is for `end`."""
        # Its usage counts as it is stored, so a front that takes over knows what has been counted.
        self._generation, self._count_end = generation, generation.count_end
        if self.cancellation:
            generation.cancel(self.cancellation)
        try:
            await generation.accepted()
            while True:
                deltas = await (
                    generation.read if generation.is_streamed else generation.read_to_end
                )()
                entry = Entry([(delta.index, delta.output) for delta in deltas])
                if generation.done:
                    entry.ended_at = int(time.time())
                    return entry
                for delta in deltas:
                    epoch = generation.weights_epoch_of(delta.index)
                    if epoch != self._epochs.get(delta.index):
                        entry.epochs[delta.index] = self._epochs[delta.index] = epoch
                await self._append(_encode(entry))
                generation.count_sent(deltas)
        except Exception as error:
            return failed(failure_of(error, log, self.about.request_id))
        finally:
            self._generation = None

    async def end(self, last: Entry) -> None:
        data = _encode(last)
        numbered = (len(self.entries), data) if self._writes_entries else None
        is_cancelled = self._head is not None and last.failure == CANCELLED
        has_failed = last.failure is not None and not is_cancelled
        parts = self._parts([*map(decode_entry, self.entries), last]) if self._head else {}
        try:
            await self._database.run(
                lambda table: table.end(self.id, numbered, parts, has_failed=has_failed)
            )
        except (NoRoomError, RequestError):
            self.is_lost = True
            self._publish_last(data, last)
            await self._end_without_answer()
        else:
            self._publish_last(data, last)

    async def _append(self, data: bytes) -> None:
        self._size += len(data) + ENTRY_BYTES
        try:
            if self._writes_entries and self._size > self._room:
                more = self._size - self._room + max(ROOM_STEP_BYTES, self._size // 4)
                await self._database.run(lambda table: table.reserve(self.id, more))
                self._room += more
            if self._writes_entries:
                await self._database.append(self.id, len(self.entries), data)
        except (NoRoomError, RequestError):
            self.is_lost, self._writes_entries = True, False
            with contextlib.suppress(RequestError):  # its end tries again
                await self._database.run(lambda table: table.drop_answer(self.id))
            self.on_reader_gone()
        self._publish(data)

    async def _end_without_answer(self) -> None:
        """It waits out a failing disk, or the record would seem to run for ever."""
        parts = self._parts([failed(NO_ROOM)]) if self._head else {}

        def end(table: RecordTable) -> None:
            table.drop_answer(self.id)
            table.end(self.id, None, parts, has_failed=True, needs_room=False)

        while True:
            with contextlib.suppress(RequestError):
                return await self._database.run(end)
            await asyncio.sleep(RETRY_SECONDS)

    def _parts(self, entries: list[Entry]) -> dict[Part, bytes]:
        assert self._head
        return self._conclude(self._head, entries)

    def _publish_last(self, data: bytes, last: Entry) -> None:
        if self._count_end:
            self._count_end(last.failure)
        self._publish(data)

    def _publish(self, data: bytes) -> None:
        self.entries.append(data)
        self._wake_readers()

    def _wake_readers(self) -> None:
        for reader in self.readers:
            reader.set()


def failed(failure: Failure) -> Entry:
    return Entry(ended_at=int(time.time()), failure=failure)
