"""Decides when to start a worker again, and when to give up."""

MAX_FAILED_STARTS = 5
FIRST_START_DELAY_SECONDS = 1.0
FIRST_DEATH_DELAY_SECONDS = 0.1
LONGEST_DELAY_SECONDS = 10.0
STABLE_SECONDS = 60


class Backoff:
    def __init__(self) -> None:
        self._has_started = False
        self._failed_starts = 0
        self._death_delay = 0.0

    def on_start(self) -> None:
        self._has_started = True
        self._failed_starts = 0

    def after_death(self, served_seconds: float, has_finished_a_job: bool) -> float:
        """Deaths never make it give up, or one request could take the server down."""
        if has_finished_a_job or served_seconds >= STABLE_SECONDS:
            self._death_delay = 0
        delay = self._death_delay
        self._death_delay = min(max(2 * delay, FIRST_DEATH_DELAY_SECONDS), LONGEST_DELAY_SECONDS)
        return delay

    def after_failed_start(self) -> float | None:
        """None to give up. What has never worked is a wrong setting, which waiting cannot fix."""
        self._failed_starts += 1
        if not self._has_started or self._failed_starts >= MAX_FAILED_STARTS:
            return None
        return FIRST_START_DELAY_SECONDS * 2.0 ** (self._failed_starts - 1)
