"""Keeps one sequence's grammar from slowing down the step that all sequences share."""

import contextlib
import time
from collections.abc import Iterator

# The allowance of CPU time: what it starts with and can save up, and what each token adds.
ALLOWANCE_SECONDS = 1.0
ALLOWANCE_PER_TOKEN_SECONDS = 0.02
# What a token takes beyond this counts against the share of the request's key.
USUAL_SECONDS = 0.002

TOO_SLOW = "its grammar is too slow to follow"


class GrammarClock:
    def __init__(self) -> None:
        self._grace_seconds = ALLOWANCE_SECONDS
        self._seconds = 0.0

    @property
    def has_run_out(self) -> bool:
        return self._grace_seconds < 0

    @contextlib.contextmanager
    def timing(self) -> Iterator[None]:
        started = time.thread_time()
        yield
        self._seconds += time.thread_time() - started

    def end_token(self) -> float:
        """The seconds that it took, beyond the usual."""
        seconds, self._seconds = self._seconds, 0
        left = self._grace_seconds + ALLOWANCE_PER_TOKEN_SECONDS - seconds
        self._grace_seconds = min(ALLOWANCE_SECONDS, left)
        return max(0, seconds - USUAL_SECONDS)
