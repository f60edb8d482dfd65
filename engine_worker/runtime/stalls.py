"""Tells a thread that is stuck from one that is only slow. It does no I/O."""

from collections.abc import Callable
from enum import Enum, auto
from typing import TypeVar

T = TypeVar("T")

# The most computing that is not held against a thread. A hung GPU kernel also keeps a CPU spinning.
LONGEST_GRACE_SECONDS = 300


class Effort(Enum):
    """What the worker's processes were seen to do since the last look."""

    NONE = auto()
    COMPUTING = auto()
    COMPILING = auto()


class Activity:
    """One thread counts its progress here, and the watchdog's thread keeps the time."""

    def __init__(self, grace_seconds: Callable[[], float]) -> None:
        self.progress = 0
        self.stuck_seconds = 0.0
        self._grace_seconds = grace_seconds
        self._is_waiting = False
        self._seen_progress = -1
        self._allowed_seconds = 0.0

    def wait_for(self, get_work: Callable[[], T]) -> T:
        self._is_waiting = True
        work = get_work()
        self.progress += 1
        self._is_waiting = False
        return work

    def tick(self, seconds: float, effort: Callable[[], Effort]) -> None:
        if self._is_waiting or self.progress != self._seen_progress:
            self._seen_progress = self.progress
            self.stuck_seconds = self._allowed_seconds = 0
        elif self._allowed_seconds < self._limit(effort()):
            self._allowed_seconds += seconds
            self.stuck_seconds = 0
        else:
            self.stuck_seconds += seconds

    def _limit(self, effort: Effort) -> float:
        if effort is Effort.COMPUTING:
            return min(self._grace_seconds(), LONGEST_GRACE_SECONDS)
        return LONGEST_GRACE_SECONDS if effort is Effort.COMPILING else 0
