"""Decides how much of a batch may be in the queue at a time.

Keys share the engine by tokens, in the queue itself. One key's batches get equal parts of its
slots, however long their rows are.
"""

import asyncio
import itertools
import math

from gateway.batches.owner import Owner
from gateway.batches.progress import ProgressTracker

# The second half is prepared and waits, so that a free slot is filled at once.
SEQUENCES_PER_SLOT = 2
MAX_BYTES = 64 * 2**20

_turns = itertools.count(1)


class ConcurrencyLimit:
    def __init__(
        self,
        owner: Owner,
        models: list[str],
        tracker: ProgressTracker,
        siblings: set["ConcurrencyLimit"],
    ) -> None:
        """`siblings` are the limits of the key's running batches."""
        self.owner = owner
        self.siblings = siblings
        self.sequences = self.bytes = 0
        self.has_unread = True
        self.look_again = asyncio.Event()
        self._models = models
        self._tracker = tracker
        self._waits_for_key = False
        self._last_turn = 0
        self._tokens_per_sequence = math.inf  # so under a limit of tokens, one row shows the way

    def note_tokens(self, per_sequence: float) -> None:
        """The estimate rises at once, and falls slowly."""
        known = self._tokens_per_sequence if self._tokens_per_sequence < math.inf else 0
        self._tokens_per_sequence = max(per_sequence, 0.9 * known + 0.1 * per_sequence)

    def take_turn(self, is_ready: bool) -> bool:
        """Whether to start a row now."""
        self._waits_for_key = is_ready and self._has_room()
        if not self._waits_for_key:
            return False
        promised = sum(w.sequences * w._tokens_per_sequence for w in self.siblings if w.sequences)
        if not (self.owner.tenant.has_half_to_spare(promised) and self._is_in_budget(promised)):
            return False
        # Or the batch whose row has just ended would always be the first to see the gap.
        waiting = [other for other in self.siblings if other._waits_for_key]
        if (first := min(waiting, key=lambda w: (w.sequences, w._last_turn))) is not self:
            first.look_again.set()
            return False
        self._waits_for_key, self._last_turn = False, next(_turns)
        return True

    def _is_in_budget(self, promised: float) -> bool:
        if (budgets := self.owner.tenant.budgets) is None:
            return True
        uncounted = sum(sibling._tracker.uncounted_tokens for sibling in self.siblings)
        return promised + uncounted < budgets.tokens_left()

    def _has_room(self) -> bool:
        if not self.sequences:
            return True
        slots = self.owner.slots(self._models)
        others = [other for other in self.siblings if other.has_unread and other is not self]
        competing = sum(not slots.keys().isdisjoint(w.owner.slots(w._models)) for w in others)
        limit = math.ceil(SEQUENCES_PER_SLOT * sum(slots.values()) / (1 + competing))
        return self.sequences < limit and self.bytes * (1 + len(others)) < MAX_BYTES
