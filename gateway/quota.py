"""The one rule for everything that keys share. It does no I/O.

A tenth of each limit is reserved, in equal parts, so a key that holds little always has room. Of
the rest, a key may hold eight times what is still free, so the heaviest key is refused first.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable

RESERVED_PART = 0.1
TIMES_THE_FREE = 8

# Gives the number of keys, which changes while the server runs.
KeyCount = Callable[[], int]


class Quota:
    """What each holder has of one limited thing. Where there is one key, it may have it all."""

    def __init__(self, limit: float, tenants: KeyCount) -> None:
        self.limit = limit
        self.total = 0
        self.held: Counter[Hashable] = Counter()
        self._tenants = tenants

    def add(self, holder: Hashable, amount: int) -> None:
        """Whether or not there is room. A negative amount gives some back."""
        self.total += amount
        self.held[holder] += amount
        if not self.held[holder]:
            del self.held[holder]

    def has_room(self, holder: Hashable, amount: int, limit: float | None = None) -> bool:
        """`limit` takes the place of the usual one."""
        limit = self.limit if limit is None else limit
        if self._tenants() == 1:
            return self.total + amount <= limit
        if self.total + amount <= limit / 2:  # the answer is clear without a look at each holder
            return True
        reserve, common, most = self._parts(limit)
        if (own := self.held[holder] + amount - reserve) <= 0:
            return True
        # A holder can pass its share, as when a prompt has more tokens than it seemed to.
        others = sum(min(max(0, n - reserve), most) for h, n in self.held.items() if h != holder)
        return own <= TIMES_THE_FREE * (common - others - own)

    def most_for_one(self, limit: float | None = None) -> int:
        """What a holder could have if nobody else had any."""
        limit = self.limit if limit is None else limit
        reserve, _, most = self._parts(limit)
        return int(limit if self._tenants() == 1 else reserve + most)

    def _parts(self, limit: float) -> tuple[float, float, float]:
        """One key's reserve, the part that is nobody's, and the most that a key can have of it."""
        common = (1 - RESERVED_PART) * limit
        most = common * TIMES_THE_FREE / (TIMES_THE_FREE + 1)
        return math.ceil(RESERVED_PART * limit / self._tenants()), common, most
