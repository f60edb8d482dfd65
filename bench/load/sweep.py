"""Finds the highest rate of arrivals at which enough requests meet a goal."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from bench.load.exchange import NO_CONNECTION
from bench.load.summary import LoadRun

MOST_TRIALS = 14
PRECISION = 1.05
LOWEST_RATE = 0.05


@dataclass(frozen=True)
class Trial:
    rate: float
    attained: float  # the share of requests that met the goal; an error misses it
    passed: bool
    run: LoadRun

    @property
    def lost_server(self) -> bool:
        return not self.run.main.succeeded and NO_CONNECTION in self.run.main.errors


def sweep(run_at: Callable[[float], LoadRun], first_rate: float, share: float) -> list[Trial]:
    """Doubles or halves the rate until it has a pass and a failure, and then closes in."""
    trials: list[Trial] = []
    rate, passing, failing = first_rate, 0.0, math.inf
    while len(trials) < MOST_TRIALS and failing > PRECISION * passing:
        run = run_at(rate)
        attained = run.main.within_goal / run.main.sent
        trials.append(Trial(rate, attained, attained >= share, run))
        if trials[-1].lost_server:
            break
        passing, failing = (rate, failing) if attained >= share else (passing, rate)
        if failing == math.inf:
            rate *= 2
        elif passing:
            rate = math.sqrt(passing * failing)
        elif (rate := rate / 2) < LOWEST_RATE or not run.main.succeeded:
            break
    return trials


def highest_rate(trials: list[Trial]) -> float | None:
    """A server that is gone has failed at some rate, and no trial tells which."""
    if any(trial.lost_server for trial in trials):
        return None
    return max((trial.rate for trial in trials if trial.passed), default=None)
