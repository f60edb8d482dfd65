"""Decides which tokens go through the model in each step."""

from engine_worker.engines.portable.attention import Chunk, KvCache
from engine_worker.engines.portable.row import Row
from engine_worker.engines.protocol import Memory, Ration
from engine_worker.engines.shares import share_step


class Scheduler:
    """The rows that fit the cache run: by rank, and then the oldest."""

    def __init__(self, prompt_tokens_per_step: int, cache_tokens: int) -> None:
        self._prompt_tokens_per_step = prompt_tokens_per_step
        self._cache_tokens = cache_tokens
        self._rows: dict[int, Row] = {}

    def add(self, row: Row) -> None:
        self._rows[row.key] = row

    def remove(self, key: int) -> None:
        self._rows.pop(key, None)

    def schedule(self, ration: Ration | None) -> dict[int, Chunk]:
        shares = share_step(self._admit(), self._prompt_tokens_per_step, ration)
        return {row.key: row.next_chunk(count) for row, count in shares}

    def row(self, key: int) -> Row:
        return self._rows[key]

    def memory(self) -> Memory:
        return Memory(sum(row.cache.length for row in self._rows.values()) / self._cache_tokens)

    def _admit(self) -> list[Row]:
        admitted: list[Row] = []
        room = self._cache_tokens
        for row in sorted(self._rows.values(), key=lambda row: row.rank):
            room -= len(row.token_ids)
            if room >= 0:
                admitted.append(row)
            elif row.cache.length:
                row.cache = KvCache()  # the rows before it have grown; it is read again later
        return admitted
