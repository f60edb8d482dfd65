"""Lengths that are fixed, or drawn for each request."""

import math
import random
import re
from dataclasses import dataclass

LONGEST = 1_000_000


@dataclass(frozen=True)
class Lengths:
    middle: float
    reach: float = 0  # uniform, this far to each side
    deviation: float = 0  # log-normal, whose long tail is what real traffic has

    @classmethod
    def parse(cls, text: str) -> "Lengths":
        """`128`, `64-192`, or a mean and a standard deviation as in `128~40`."""
        found = re.fullmatch(r"\s*(\d{1,7})\s*(?:([-~])\s*(\d{1,7})\s*)?", text)
        if not found:
            raise ValueError(f"must be like 128, 64-192 or 128~40, not {text!r}")
        first, second = int(found[1]), int(found[3] or found[1])
        if not first or max(first, second) > LONGEST or (found[2] == "-" and second < first):
            raise ValueError(f"must be from 1 to {LONGEST:,}, and a range must rise, not {text!r}")
        if found[2] == "~":
            return cls(first, deviation=second)
        return cls((first + second) / 2, reach=(second - first) / 2)

    def __str__(self) -> str:
        if self.reach:
            return f"{self.middle - self.reach:,.0f} to {self.middle + self.reach:,.0f}"
        return f"{self.middle:,.0f}" + f" ± {self.deviation:,.0f}" * bool(self.deviation)

    def draw(self, dice: random.Random) -> int:
        if not self.deviation:
            return dice.randint(round(self.middle - self.reach), round(self.middle + self.reach))
        variance = math.log1p((self.deviation / self.middle) ** 2)
        drawn = dice.lognormvariate(math.log(self.middle) - variance / 2, math.sqrt(variance))
        return min(max(1, round(drawn)), LONGEST)
