"""The figures of a run. Times are in seconds."""

import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from bench.load.client import Outcome
from bench.load.exchange import Record
from bench.load.workloads import Workload

# Beyond either, the client's own work shows in the figures.
BUSY_CPU_SHARE = 0.85
LATE_TIMER_SECONDS = 0.02
TIMELINE_POINTS = 60


def _first_token(record: Record) -> float | None:
    return record.events[0] - record.planned if record.events else None


def _per_token(record: Record) -> float | None:
    if not record.events or record.completion_tokens < 2:
        return None
    return (record.events[-1] - record.events[0]) / (record.completion_tokens - 1)


_MEASURES: dict[str, Callable[[Record], float | None]] = {
    "first_token": _first_token,
    "per_token": _per_token,
    "end_to_end": lambda record: record.ended - record.planned,
}

# The longest that each of those may be, by its name.
Goal = dict[str, float]
NO_GOAL: Goal = {}


@dataclass(frozen=True)
class Spread:
    mean: float
    percentiles: list[float]  # from the 0th to the 100th

    @property
    def median(self) -> float:
        return self.percentiles[50]


@dataclass(frozen=True)
class Group:
    """One workload's requests. Only those that succeeded count towards rates and times."""

    name: str
    seconds: float
    sent: int
    succeeded: int
    within_goal: int
    prompt_tokens: int
    completion_tokens: int
    vectors: int
    events: int
    per_second: dict[str, float]  # of each unit, and of good requests
    latency: dict[str, Spread]
    errors: dict[str, int]
    error_examples: dict[str, str]
    timeline: list[float]  # requests that ended, a second, in equal parts of the run


@dataclass(frozen=True)
class LoadRun:
    workload: Workload
    model: str
    seed: int
    goal: Goal
    groups: list[Group]
    client_cpu_shares: list[float]
    warning: str | None

    @property
    def main(self) -> Group:
        return self.groups[0]

    @property
    def has_errors(self) -> bool:
        return any(group.errors for group in self.groups)


def summarize(
    workload: Workload, model: str, seed: int, outcomes: list[Outcome], goal: Goal
) -> LoadRun:
    started = min(outcome.started for outcome in outcomes)
    by_group: dict[str, list[Record]] = {workload.name: []}
    for record in itertools.chain.from_iterable(outcome.records for outcome in outcomes):
        by_group.setdefault(record.group, []).append(record)
    groups = [group_of(name, records, started, goal) for name, records in by_group.items()]
    shares = [outcome.cpu_share for outcome in outcomes]
    return LoadRun(workload, model, seed, goal, groups, shares, _warning(outcomes))


def group_of(name: str, records: list[Record], started: float, goal: Goal) -> Group:
    seconds = max(record.ended for record in records) - started
    good = [record for record in records if not record.error]
    samples: dict[str, ArrayLike] = {
        measure: [value for value in map(of, good) if value is not None]
        for measure, of in _MEASURES.items()
    }
    samples["gap"] = np.concatenate([[], *(np.diff(r.events) for r in good if r.events)])
    counts = {
        "request": len(good),
        "good_request": sum(_meets(record, goal) for record in good),
        "prompt_token": sum(record.prompt_tokens for record in good),
        "token": sum(record.completion_tokens for record in good),
        "vector": sum(record.vectors for record in good),
    }
    ends, _ = np.histogram([r.ended - started for r in good], TIMELINE_POINTS, (0, seconds))
    return Group(
        name=name,
        seconds=seconds,
        sent=len(records),
        succeeded=len(good),
        within_goal=counts["good_request"],
        prompt_tokens=counts["prompt_token"],
        completion_tokens=counts["token"],
        vectors=counts["vector"],
        events=sum(len(record.events) for record in good),
        per_second={unit: count / seconds for unit, count in counts.items()},
        latency={measure: _spread(own) for measure, own in samples.items() if np.size(own)},
        errors=dict(Counter(record.error for record in records if record.error)),
        error_examples={record.error: record.detail for record in records if record.error},
        timeline=(ends * TIMELINE_POINTS / seconds).tolist(),
    )


def _meets(record: Record, goal: Goal) -> bool:
    whole = record.ended - record.planned
    unstreamed = {"first_token": whole, "per_token": whole / max(1, record.completion_tokens)}
    for measure, longest in goal.items():
        value = _MEASURES[measure](record) if record.events else unstreamed.get(measure, whole)
        if value is not None and value > longest:
            return False
    return True


def _spread(samples: ArrayLike) -> Spread:
    values = np.asarray(samples, dtype=float)
    return Spread(float(values.mean()), np.percentile(values, range(101)).tolist())


def _warning(outcomes: list[Outcome]) -> str | None:
    busiest = max(outcome.cpu_share for outcome in outcomes)
    latest = max(float(np.percentile(outcome.delays or [0], 90)) for outcome in outcomes)
    if busiest >= BUSY_CPU_SHARE:
        cause = f"a process used {busiest:.0%} of a core. Give it more --processes"
    elif latest >= LATE_TIMER_SECONDS:
        cause = f"a tenth of its timers were over {1000 * latest:.0f} ms late. Give it free cores"
    else:
        return None
    return f"The client may be the bottleneck: {cause}."
