"""Holds a key to the tokens that it may use in a day and in a month, by UTC's calendar."""

import math
import time
from collections.abc import Callable
from datetime import UTC, datetime, timedelta

from gateway.telemetry.usage import periods_at
from shared.errors import ErrorCode, Failure


class Budgets:
    def __init__(
        self,
        per_day: int | None,
        per_month: int | None,
        spent: Callable[[str], int],
        clock: Callable[[], float] = time.time,
    ) -> None:
        """`spent` gives the key's tokens in a period."""
        self._per_day = per_day or math.inf
        self._per_month = per_month or math.inf
        self._spent = spent
        self._clock = clock

    def tokens_left(self) -> float:
        day, month = periods_at(self._clock())
        return min(self._per_day - self._spent(day), self._per_month - self._spent(month))

    def refusal(self) -> Failure | None:
        day, month = periods_at(now := self._clock())
        if self._spent(month) >= self._per_month:
            limit = f"{self._per_month:,} tokens a month"
            reset = (_start_of(f"{month}-01") + timedelta(days=31)).replace(day=1)
        elif self._spent(day) >= self._per_day:
            limit, reset = f"{self._per_day:,} tokens a day", _start_of(day) + timedelta(days=1)
        else:
            return None
        message = (
            f"This API key has used its budget of {limit}, which resets at "
            f"{reset:%Y-%m-%dT%H:%M:%SZ}."
        )
        return Failure(
            ErrorCode.INSUFFICIENT_QUOTA, message, None, math.ceil(reset.timestamp() - now)
        )


def _start_of(day: str) -> datetime:
    return datetime.fromisoformat(day).replace(tzinfo=UTC)
