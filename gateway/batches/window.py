"""Decides how much of a batch may be in the queue at a time.

Keys share the engine by tokens, in the queue itself. One key's batches get equal parts of its
window, and so of its slots, however long their rows are.
"""

import math
from dataclasses import dataclass

from gateway.batches.owner import Owner

# The second half is prepared and waits, so that a free slot is filled at once.
SEQUENCES_PER_SLOT = 2
MAX_BYTES = 64 * 2**20


@dataclass(eq=False)
class Window:
    owner: Owner
    models: list[str]
    neighbours: set["Window"]  # those of the key's batches that have rows to start
    sequences: int = 0
    bytes: int = 0

    @property
    def has_room(self) -> bool:
        if not self.owner.tenant.has_half_to_spare():
            return False
        if not self.sequences:
            return True
        slots = self.owner.slots(self.models)
        others = self.neighbours - {self}
        rivals = sum(not slots.keys().isdisjoint(w.owner.slots(w.models)) for w in others)
        limit = math.ceil(SEQUENCES_PER_SLOT * sum(slots.values()) / (1 + rivals))
        return self.sequences < limit and self.bytes * (1 + len(others)) < MAX_BYTES
