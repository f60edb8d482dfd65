"""Holds the jobs that are on no worker, and decides where each goes next."""

from collections import OrderedDict
from collections.abc import Callable

from gateway.queue.blame import Blame
from gateway.queue.job import Job
from gateway.queue.replica import Replica
from shared.errors import ErrorCode, Failure

_POISON = Failure(
    ErrorCode.POISON_REQUEST,
    "This request stopped the engine again and again, also when it ran alone.",
)
_WEIGHTS_CHANGED = Failure(
    ErrorCode.WEIGHTS_CHANGED,
    "The engine stopped, and the model that began this answer has since been replaced.",
)


class Router:
    def __init__(self, blame: Blame, fail: Callable[[Job, Failure], None]) -> None:
        self.replicas: dict[int, Replica] = {}
        self.suspects: OrderedDict[int, Job] = OrderedDict()
        # While another replica is on its way, the only one is not risked on a trial.
        self.awaits_spare = False
        self._blame = blame
        self._fail = fail
        self._unprepared: OrderedDict[int, Job] = OrderedDict()
        self._waiting: OrderedDict[int, Job] = OrderedDict()
        self._court: Replica | None = None  # it runs suspects, and nothing else

    def add(self, job: Job) -> OrderedDict[int, Job]:
        if self._blame.is_suspect(job):
            line = self.suspects
        else:
            line = self._waiting if job.plan else self._unprepared
        line[job.id] = job
        return line

    def add_first(self, jobs: list[Job]) -> None:
        for job in reversed(jobs):
            self.add(job).move_to_end(job.id, last=False)

    def remove(self, job: Job) -> None:
        for line in (self._waiting, self._unprepared, self.suspects):
            line.pop(job.id, None)
        for replica in self.replicas.values():
            replica.abort(job)

    def route(self) -> None:
        if self.suspects or self._court:
            self._hold_trial()
        while self._waiting and (replica := self._roomiest()) and replica.room > 0:
            self._send(self._waiting.popitem(last=False)[1], replica)
        # A prompt is prepared at once, however full the engine is.
        while self._unprepared and (replica := self._roomiest()):
            self._send(self._unprepared.popitem(last=False)[1], replica, run=replica.room > 0)
        if self.suspects and not self._court:
            self._hold_trial()

    def _roomiest(self) -> Replica | None:
        usable = [r for r in self.replicas.values() if r.takes_jobs and r is not self._court]
        if len(usable) == 1:
            return usable[0]
        return max(usable, key=_idleness, default=None)

    def _send(self, job: Job, replica: Replica, run: bool = True) -> None:
        if self._blame.is_convicted(job):
            self._fail(job, _POISON)
        elif replica is not self._court and self._blame.is_suspect(job):
            self.suspects[job.id] = job
        elif not job.is_bound_to_weights or job.weights_epoch == replica.weights_epoch:
            replica.take(job, run)
        elif same := [r for r in self.replicas.values() if r.weights_epoch == job.weights_epoch]:
            max(same, key=_idleness).take(job)
        else:
            self._fail(job, _WEIGHTS_CHANGED)

    def _hold_trial(self) -> None:
        if self._court not in self.replicas.values():
            self._court = None
        for job in [job for job in self.suspects.values() if self._blame.is_convicted(job)]:
            self._fail(job, _POISON)
        while not (self._court and any(map(self._blame.is_suspect, self._court.jobs))):
            self._court = court = self._choose_court() if self.suspects else None
            if court is None:
                return
            self._vacate(court)
            if court.jobs:
                return
            for job in self._blame.next_group(list(self.suspects.values())):
                self._send(self.suspects.pop(job.id), court)

    def _vacate(self, replica: Replica) -> None:
        jobs = list(replica.running.values())
        for job in jobs:
            replica.abort(job)
        self.add_first([job for job in jobs if job.plan])  # the rest join with their verdicts

    def _choose_court(self) -> Replica | None:
        usable = [replica for replica in self.replicas.values() if replica.takes_jobs]
        if self._court in usable:
            return self._court
        if len(usable) == 1 and self.awaits_spare:
            return None
        return max(usable, key=_idleness, default=None)


def _idleness(replica: Replica) -> tuple[int, int, float]:
    return replica.room, -len(replica.preparing), -replica.load.kv_usage
