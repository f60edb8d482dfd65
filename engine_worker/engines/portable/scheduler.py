"""Decides which tokens go through the model in each step."""

from engine_worker.engines.portable.attention import Chunk, KvCache
from engine_worker.engines.portable.row import Row
from shared.wire import Load


class Scheduler:
    """First come, first served: the oldest rows that fit the slots and the cache run."""

    def __init__(self, slots: int, prompt_tokens_per_step: int, cache_tokens: int) -> None:
        self._slots = slots
        self._prompt_tokens_per_step = prompt_tokens_per_step
        self._cache_tokens = cache_tokens
        self._rows: dict[int, Row] = {}

    def add(self, row: Row) -> None:
        self._rows[row.key] = row

    def remove(self, key: int) -> None:
        self._rows.pop(key, None)

    def schedule(self) -> dict[int, Chunk]:
        """Every answering row gets its next token, and long prompts are read in pieces."""
        chunks = {}
        budget = self._prompt_tokens_per_step
        for row in self._admit():
            count = 1 if row.unread == 1 else min(row.unread, budget)
            if row.unread > 1:
                budget -= count
            if count:
                chunks[row.key] = row.next_chunk(count)
        return chunks

    def row(self, key: int) -> Row:
        return self._rows[key]

    def load(self) -> Load:
        cached = sum(row.cache.length for row in self._rows.values())
        return Load(max(0, self._slots - len(self._rows)), cached / self._cache_tokens)

    def _admit(self) -> list[Row]:
        admitted: list[Row] = []
        room = self._cache_tokens
        for row in self._rows.values():
            room -= len(row.token_ids)
            if room >= 0 and len(admitted) < self._slots:
                admitted.append(row)
            elif row.cache.length:
                row.cache = KvCache()  # older rows have grown; this one is read again later
        return admitted
