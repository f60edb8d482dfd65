"""Decides which tokens go through the model in each step."""

from functools import partial

from engine_worker.engines.portable.attention import Chunk, KvCache
from engine_worker.engines.portable.prefix_cache import PrefixCache
from engine_worker.engines.portable.sequence import PortableSequence
from engine_worker.engines.protocol import Memory, TokenBudget
from engine_worker.engines.step_tokens import allot_tokens


class Scheduler:
    """The sequences that fit the cache run: by priority, and then the oldest."""

    def __init__(
        self,
        prompt_tokens_per_step: int,
        cache_tokens: int,
        max_adapters: int,
        keeps_prefixes: bool,
    ) -> None:
        self._keeps_prefixes = keeps_prefixes
        self._prefixes = PrefixCache()
        self._prompt_tokens_per_step = prompt_tokens_per_step
        self._cache_tokens = cache_tokens
        self._max_adapters = max_adapters
        self._sequences: dict[int, PortableSequence] = {}

    def add(self, sequence: PortableSequence) -> None:
        self._sequences[sequence.seq_id] = sequence

    def remove(self, seq_id: int) -> None:
        sequence = self._sequences.pop(seq_id, None)
        if sequence and sequence.may_be_cached and self._keeps_prefixes:
            self._prefixes.keep(sequence)

    def forget_prefixes(self) -> None:
        self._prefixes = PrefixCache()
        for sequence in self._sequences.values():
            sequence.may_be_cached = False

    def schedule(self, budget: TokenBudget | None) -> dict[int, Chunk]:
        allot = partial(allot_tokens, self._admit(), self._prompt_tokens_per_step, budget)
        allotted = allot()
        # A prompt is looked up only at its turn, as one before it may compute its prefix.
        while any(self._restore_prefix(sequence) for sequence, _ in allotted):
            allotted = allot()
        growing = {sequence.seq_id: sequence.cache.length + count for sequence, count in allotted}
        used = sum(max(s.cache.capacity, growing.get(n, 0)) for n, s in self._sequences.items())
        self._prefixes.shrink_to(self._cache_tokens - used)
        return {sequence.seq_id: sequence.next_chunk(count) for sequence, count in allotted}

    def sequence(self, seq_id: int) -> PortableSequence:
        return self._sequences[seq_id]

    def memory(self) -> Memory:
        return Memory(
            sum(sequence.cache.length for sequence in self._sequences.values()) / self._cache_tokens
        )

    def _restore_prefix(self, sequence: PortableSequence) -> bool:
        if sequence.has_started or sequence.needs_all_logits or not self._keeps_prefixes:
            return False
        is_found = self._prefixes.restore(sequence, self._sequences.values())
        sequence.cached_tokens = sequence.cache.length
        return is_found

    def _admit(self) -> list[PortableSequence]:
        admitted: list[PortableSequence] = []
        room, adapters = self._cache_tokens, set[str]()
        for sequence in sorted(self._sequences.values(), key=lambda sequence: sequence.priority):
            room -= len(sequence.token_ids)
            if sequence.adapter and len(adapters) < self._max_adapters:
                adapters.add(sequence.adapter)
            if room >= 0 and sequence.adapter in (None, *adapters):
                admitted.append(sequence)
            elif room < 0 and sequence.cache.length:
                sequence.cache = KvCache()  # those before it have grown; it is recomputed
        return admitted
