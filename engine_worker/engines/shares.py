"""Shares out one step's tokens, for engines that have no scheduler of their own."""

from typing import Protocol, TypeVar

from engine_worker.engines.protocol import Ration
from shared.rank import Rank


class Row(Protocol):
    rank: Rank

    @property
    def unread(self) -> int:
        """1 for a row that is answering."""

    @property
    def has_started(self) -> bool: ...


R = TypeVar("R", bound=Row)


def share_step(rows: list[R], prompt_tokens: int, ration: Ration | None) -> list[tuple[R, int]]:
    """Each answering row gets a token, and prompts share `prompt_tokens` in the order given."""
    bulk_tokens = len(rows) + prompt_tokens
    if ration:
        chat_is_reading = any(row.unread > 1 and not row.rank.is_bulk for row in rows)
        bulk_tokens = 0 if chat_is_reading else ration.tokens
    shares = []
    for row in sorted(rows, key=lambda row: row.unread > 1):
        count = min(row.unread, prompt_tokens) if row.unread > 1 else 1
        if ration and row.rank.is_bulk:
            count = min(count, bulk_tokens) if row.has_started or ration.may_start else 0
            bulk_tokens -= count
        if row.unread > 1:
            prompt_tokens -= count
        if count:
            shares.append((row, count))
    return shares
