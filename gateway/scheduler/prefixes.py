"""Hashes the prefixes of prompts, and guesses which a replica has from those that it was sent.

That guess goes by text, as a job is routed before a worker has made tokens of it.
"""

import bisect
from collections import OrderedDict
from collections.abc import Iterator

from shared.prompts import ChatPrompt, Passages, Prompt, TextPrompt
from shared.sampling import Sampling

PIECE_CHARS = 256
PIECE_TOKENS = 64
# How far from its end a prompt is searched for the end of an earlier one.
LAST_PIECES = 64
MAX_REMEMBERED = 32_768  # for each replica
BLOCK_TOKENS = 128

# A count of pieces, and the hash of that many.
PrefixHash = tuple[int, int]


def hash_prefixes(prompt: Prompt, sampling: Sampling) -> list[PrefixHash]:
    """Longest first."""
    prefix_hashes: list[PrefixHash] = []
    state, chars = hash((sampling.cache_salt, sampling.adapter_key)), 0
    for piece in _pieces(prompt):
        state = hash((state, piece))
        chars += len(piece) * (PIECE_CHARS // PIECE_TOKENS if isinstance(piece, tuple) else 1)
        if chars >= PIECE_CHARS:  # less is not worth an uneven load
            prefix_hashes.append((len(prefix_hashes) + 1, state))
    early = [entry for entry in prefix_hashes[:-LAST_PIECES] if _is_milestone(entry)]
    return (early + prefix_hashes[-LAST_PIECES:])[::-1]


def hash_blocks(ids: list[int], sampling: Sampling) -> list[int]:
    """For each whole block, a hash of the prompt as far as its end."""
    state, whole = hash((sampling.cache_salt, sampling.adapter_key)), tuple(ids)
    ends = range(BLOCK_TOKENS, len(ids) + 1, BLOCK_TOKENS)
    return [state := hash((state, whole[end - BLOCK_TOKENS : end])) for end in ends]


class Prefixes:
    def __init__(self) -> None:
        self._hashes: OrderedDict[int, None] = OrderedDict()

    def longest(self, prefix_hashes: list[PrefixHash]) -> int:
        return next((count for count, state in prefix_hashes if state in self._hashes), 0)

    def uncached_part(self, prefix_hashes: list[PrefixHash]) -> float:
        return 1 - self.longest(prefix_hashes) / prefix_hashes[0][0] if prefix_hashes else 1

    def has_session(self, session: int | None) -> bool:
        return session in self._hashes

    def remember(self, prefix_hashes: list[PrefixHash], session: int | None = None) -> None:
        states = [state for _, state in (*prefix_hashes[:2], *filter(_is_milestone, prefix_hashes))]
        for state in states if session is None else [*states, session]:
            self._hashes[state] = None
            self._hashes.move_to_end(state)
        while len(self._hashes) > MAX_REMEMBERED:
            self._hashes.popitem(last=False)


class RowBlocks:
    """The blocks of the batch rows that a replica was sent last, as many as its cache holds."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity  # in tokens
        self._first_jobs: OrderedDict[int, int] = OrderedDict()  # that brought each

    def count(self, blocks: list[int]) -> int:
        """How many it has. Those are the first ones, as a block outlasts those after it."""
        return bisect.bisect(blocks, False, key=lambda block: block not in self._first_jobs)

    def first_job(self, blocks: list[int]) -> int | None:
        """The one that brought the last of those."""
        count = self.count(blocks)
        return self._first_jobs[blocks[count - 1]] if count else None

    def add(self, blocks: list[int], job_id: int) -> None:
        for block in reversed(blocks):
            self._first_jobs.setdefault(block, job_id)
            self._first_jobs.move_to_end(block)
        while len(self._first_jobs) * BLOCK_TOKENS > self.capacity:
            self._first_jobs.popitem(last=False)


def _is_milestone(entry: PrefixHash) -> bool:
    """1, 2, 3, 4, 6, 8, 12 and so on: few, yet within a third of any shared beginning."""
    count = entry[0]
    return count // (count & -count) <= 3


def _pieces(prompt: Prompt) -> Iterator[str | bytes | tuple[int, ...]]:
    if isinstance(prompt, TextPrompt):
        yield from _cut(prompt.text)
    elif isinstance(prompt, Passages):
        yield from _cut("".join(prompt.texts))
    elif isinstance(prompt, ChatPrompt):
        if prompt.tools:
            yield prompt.tools.definitions
        for message in prompt.messages:
            for part in message.content:
                yield from _cut(part) if isinstance(part, str) else [part.data]
    else:
        starts = range(0, len(prompt.ids), PIECE_TOKENS)
        yield from (tuple(prompt.ids[start : start + PIECE_TOKENS]) for start in starts)


def _cut(text: str) -> Iterator[str]:
    return (text[start : start + PIECE_CHARS] for start in range(0, len(text), PIECE_CHARS))
