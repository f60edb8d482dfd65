"""Counts usage in memory until the ledger has it. It does no I/O, and runs for every token."""

import time
from collections import Counter
from dataclasses import dataclass
from typing import Literal, NamedTuple

HOUR, DAY = 3600, 86_400
# What waits in memory while the ledger cannot be written.
MAX_UNWRITTEN_ROWS = 100_000

Kind = Literal["completions", "embeddings"]


class Labels(NamedTuple):
    """What usage is counted by. No client chooses any of this text."""

    owner: str  # a later key with the same name has another
    key: str
    model: str
    kind: Kind
    is_bulk: bool
    is_batch: bool


@dataclass(slots=True)
class Counts:
    requests: int = 0
    input_tokens: int = 0
    cached_tokens: int = 0  # of the input tokens
    output_tokens: int = 0

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def add(self, other: "Counts") -> None:
        self.requests += other.requests
        self.input_tokens += other.input_tokens
        self.cached_tokens += other.cached_tokens
        self.output_tokens += other.output_tokens


Rows = dict[tuple[int, Labels], Counts]  # by the start of an hour
Totals = Counter[tuple[str, str]]  # of tokens, by period and owner


def periods_at(moment: float) -> tuple[str, str]:
    """The names of its day and its month, in UTC."""
    day = time.strftime("%Y-%m-%d", time.gmtime(moment))
    return day, day[:-3]


class UsageCounter:
    """One front's. The ledger calls `collect`, stores the rows, and then calls `confirm`."""

    def __init__(self) -> None:
        self.dropped_rows = 0
        self._recent: dict[Labels, Counts] = {}
        self._recent_tokens: Counter[str] = Counter()  # by owner
        self._unwritten: Rows = {}
        self._totals: Totals = Counter()  # with what is unwritten

    def add(self, labels: Labels, counts: Counts) -> None:
        self._recent.setdefault(labels, Counts()).add(counts)
        self._recent_tokens[labels.owner] += counts.tokens

    def add_output(self, labels: Labels, tokens: int) -> None:
        if (counts := self._recent.get(labels)) is None:
            counts = self._recent[labels] = Counts()
        counts.output_tokens += tokens
        self._recent_tokens[labels.owner] += tokens

    def spent(self, owner: str, period: str) -> int:
        """The tokens so far in the current day or month."""
        return self._totals[period, owner] + self._recent_tokens[owner]

    def collect(self, now: float) -> Rows:
        """All that has not been confirmed. What is new is put down to the current hour."""
        recent, self._recent, self._recent_tokens = self._recent, {}, Counter()
        hour, periods = int(now) // HOUR * HOUR, periods_at(now)
        for labels, counts in recent.items():
            for period in periods:
                self._totals[period, labels.owner] += counts.tokens
            if len(self._unwritten) < MAX_UNWRITTEN_ROWS or (hour, labels) in self._unwritten:
                self._unwritten.setdefault((hour, labels), Counts()).add(counts)
            else:
                self.dropped_rows += 1
        return self._unwritten

    def confirm(self, stored_totals: Totals | None) -> None:
        """The totals are given when they may differ from those here."""
        self._unwritten = {}
        if stored_totals is not None:
            self._totals = stored_totals


class RequestUsage:
    """What one request has been counted for."""

    __slots__ = ("_counter", "counted", "labels")

    def __init__(self, counter: UsageCounter, labels: Labels) -> None:
        self.labels = labels
        self.counted = Counts()
        self._counter = counter

    def add_output(self, tokens: int) -> None:
        self.counted.output_tokens += tokens
        self._counter.add_output(self.labels, tokens)

    def raise_to(self, input_tokens: int, cached_tokens: int, output_tokens: int) -> None:
        """Count the request, and the part of these totals that has not been counted."""
        before, self.counted = self.counted, Counts(1, input_tokens, cached_tokens, output_tokens)
        more = Counts(
            1 - before.requests,
            input_tokens - before.input_tokens,
            cached_tokens - before.cached_tokens,
            output_tokens - before.output_tokens,
        )
        self._counter.add(self.labels, more)
