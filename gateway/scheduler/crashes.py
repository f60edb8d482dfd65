"""Finds the request that keeps killing workers.

A job that was on a worker at two deaths is a suspect. Suspects run in quarantine, in groups that
shrink with each further death, until one has killed a worker alone often enough to count as poison.
"""

import math
from collections import OrderedDict
from dataclasses import dataclass, replace
from enum import Enum, auto

from gateway.scheduler.job import Job

DEATHS_TO_SUSPECT = 2
# A restart costs far more than a run in quarantine, so a group splits in four rather than two.
SPLIT = 4
TOKENS_TO_CLEAR = 16
# A death with one job on the worker counts against that job: more if it surely came from inside.
POISON_SCORE = 6
CRASH_SCORE = 3
KILL_BEFORE_A_TOKEN_SCORE = 2
KILL_SCORE = 1

MEMORY_SECONDS = 3600
MAX_REMEMBERED = 4096


class Death(Enum):
    CRASHED = auto()  # an exception, a fault or a stuck thread
    KILLED = auto()  # or frozen; a job may be the cause, by using up memory, but seldom is


@dataclass(slots=True, order=True)
class _Record:
    score: int = 0
    deaths: int = 0
    group_size: int = 0
    tokens_to_clear: int = TOKENS_TO_CLEAR
    has_crashed: bool = False


# What one death added to each record.
ScoreChanges = list[tuple[_Record, int]]


class CrashTracker:
    def __init__(self) -> None:
        self.records: dict[int, _Record] = {}  # of live jobs, by id
        # By fingerprint, of jobs that are gone, with the time to forget each.
        self._memory: OrderedDict[bytes, tuple[_Record, float]] = OrderedDict()
        self._now = 0.0

    def is_suspect(self, job: Job) -> bool:
        record = self._record(job)
        return record is not None and record.deaths >= DEATHS_TO_SUSPECT

    def is_poison(self, job: Job) -> bool:
        record = self.records.get(job.id)
        return any(r.score >= POISON_SCORE for r in (record, self._recall(job)) if r)

    def next_group(self, suspects: list[Job]) -> list[Job]:
        sizes = [self.records[job.id].group_size for job in suspects]
        alike = [job for job, size in zip(suspects, sizes, strict=True) if size == sizes[0]]
        return alike[: sizes[0]]

    def on_death(self, jobs: list[Job], death: Death) -> ScoreChanges:
        changes = []
        for job in jobs:
            record = self._record(job) or self.records.setdefault(job.id, _Record())
            record.deaths += 1
            record.group_size = math.ceil(len(jobs) / SPLIT)
            record.has_crashed |= death is Death.CRASHED
            record.score += (score := _score(job, death) if len(jobs) == 1 else 0)
            changes.append((record, score))
        return changes

    def revert(self, changes: ScoreChanges) -> None:
        for record, score in changes:
            record.deaths -= 1
            record.score -= score

    def on_progress(self, job: Job, finished: bool) -> None:
        record = self.records.get(job.id)
        if record and record.deaths and (finished or job.new_tokens >= record.tokens_to_clear):
            # A job that crashes each engine only after some tokens must not escape for ever.
            tokens = record.tokens_to_clear * (2 if record.has_crashed else 1)
            self.records[job.id] = _Record(tokens_to_clear=tokens)
            if self._recall(job) and not self.is_poison(job):
                del self._memory[job.source.fingerprint]

    def on_gone(self, job: Job) -> None:
        """A client must not shake its record off by leaving and sending the request again."""
        record = self.records.pop(job.id, None)
        if record and record.deaths and record > (self._recall(job) or _Record()):
            self._memory[job.source.fingerprint] = record, self._now + MEMORY_SECONDS
            self._memory.move_to_end(job.source.fingerprint)
            if len(self._memory) > MAX_REMEMBERED:
                self._memory.popitem(last=False)

    def tick(self, seconds: float) -> None:
        self._now += seconds
        while self._memory and next(iter(self._memory.values()))[1] <= self._now:
            self._memory.popitem(last=False)

    def _record(self, job: Job) -> _Record | None:
        if job.id not in self.records and (earlier := self._recall(job)):
            self.records[job.id] = replace(earlier)
        return self.records.get(job.id)

    def _recall(self, job: Job) -> _Record | None:
        entry = self._memory.get(job.source.fingerprint) if self._memory else None
        return entry[0] if entry else None


def _score(job: Job, death: Death) -> int:
    if death is Death.CRASHED:
        return CRASH_SCORE
    return KILL_SCORE if job.new_tokens else KILL_BEFORE_A_TOKEN_SCORE
