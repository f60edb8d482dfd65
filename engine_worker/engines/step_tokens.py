"""Shares out one step's tokens, for engines that have no scheduler of their own."""

from typing import Protocol, TypeVar

from engine_worker.engines.protocol import TokenBudget
from shared.priority import Priority


class Schedulable(Protocol):
    priority: Priority

    @property
    def uncomputed_tokens(self) -> int:
        """1 during decode."""

    @property
    def has_started(self) -> bool: ...


R = TypeVar("R", bound=Schedulable)


def allot_tokens(
    sequences: list[R], prompt_tokens: int, budget: TokenBudget | None
) -> list[tuple[R, int]]:
    """Each decode gets a token, and prefills share `prompt_tokens` in the order given."""
    bulk_tokens = len(sequences) + prompt_tokens
    if budget:
        interactive_prefills = any(
            sequence.uncomputed_tokens > 1 and not sequence.priority.is_bulk
            for sequence in sequences
        )
        bulk_tokens = 0 if interactive_prefills else budget.tokens
    allotted = []
    for sequence in sorted(sequences, key=lambda sequence: sequence.uncomputed_tokens > 1):
        count = (
            min(sequence.uncomputed_tokens, prompt_tokens) if sequence.uncomputed_tokens > 1 else 1
        )
        if budget and sequence.priority.is_bulk:
            count = min(count, bulk_tokens) if sequence.has_started or budget.may_start else 0
            bulk_tokens -= count
        if sequence.uncomputed_tokens > 1:
            prompt_tokens -= count
        if count:
            allotted.append((sequence, count))
    return allotted
