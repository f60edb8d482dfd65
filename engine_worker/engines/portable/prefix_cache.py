"""Keeps the keys and values of sequences that have ended, for prompts that begin the same way."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine_worker.engines.portable.attention import KvCache
from engine_worker.engines.portable.sequence import PortableSequence

# A shorter match saves less than it costs to copy.
FEWEST_TOKENS = 32
MAX_ENTRIES = 256  # each look-up goes through all of them


class _Entry(NamedTuple):
    owner: tuple[str | None, str | None]
    token_ids: NDArray[np.int64]
    cache: KvCache


class PrefixCache:
    def __init__(self) -> None:
        self._entries: dict[KvCache, _Entry] = {}  # the least recently used first

    def keep(self, sequence: PortableSequence) -> None:
        if sequence.cache.length < FEWEST_TOKENS:
            return
        ids = np.array(sequence.token_ids[: sequence.cache.length])
        for entry in self._of(sequence):
            if _common_length(ids, entry.token_ids) == len(entry.token_ids):
                del self._entries[entry.cache]  # the new one has all of it
        self._entries[sequence.cache] = _Entry(sequence.cache_owner, ids, sequence.cache)

    def restore(self, sequence: PortableSequence, running: Iterable[PortableSequence]) -> bool:
        """Give it the longest prefix that it shares with any sequence, whether ended or running."""
        ids = np.array(sequence.token_ids[:-1])  # the last must be computed, to get the next
        if len(ids) < FEWEST_TOKENS:
            return False
        entries = self._of(sequence) + [
            _Entry(other.cache_owner, np.array(other.token_ids[: other.cache.length]), other.cache)
            for other in running
            if other.cache_owner == sequence.cache_owner and other.may_be_cached
        ]
        lengths = [_common_length(ids, entry.token_ids) for entry in entries]
        if (length := max(lengths, default=0)) < FEWEST_TOKENS:
            return False
        source = entries[lengths.index(length)].cache
        entry = self._entries.pop(source, None)
        if entry and source.length - length < FEWEST_TOKENS:  # too little would be left to keep
            sequence.cache, source.length = source, length
        else:
            sequence.cache = source.copy(length)
            if entry:
                self._entries[source] = entry
        return True

    def shrink_to(self, tokens: int) -> None:
        size = sum(cache.capacity for cache in self._entries)
        while self._entries and (size > tokens or len(self._entries) > MAX_ENTRIES):
            size -= self._entries.pop(next(iter(self._entries))).cache.capacity

    def _of(self, sequence: PortableSequence) -> list[_Entry]:
        return [entry for entry in self._entries.values() if entry.owner == sequence.cache_owner]


def _common_length(one: NDArray[np.int64], other: NDArray[np.int64]) -> int:
    length = min(len(one), len(other))
    differs = one[:length] != other[:length]
    return int(differs.argmax()) if differs.any() else length
