"""Holds the jobs that are on no worker, and decides where each goes next."""

from collections import OrderedDict
from collections.abc import Callable
from enum import Enum, auto

from gateway.queue.blame import Blame
from gateway.queue.fair_line import FairLine
from gateway.queue.job import Job
from gateway.queue.placement import idlest, nearest
from gateway.queue.replica import Replica
from gateway.settings import QueueSettings
from shared.errors import ErrorCode, Failure
from shared.rank import Rank

# However many chats there are, overdue bulk work gets one slot in this many.
SLOTS_PER_OVERDUE = 16

_POISON = Failure(
    ErrorCode.POISON_REQUEST,
    "This request stopped the engine again and again, also when it ran alone.",
)
WEIGHTS_CHANGED = Failure(
    ErrorCode.WEIGHTS_CHANGED,
    "The answer was interrupted, and the model that began it has since been replaced.",
)


class Flow(Enum):
    OPEN = auto()
    DRAINING = auto()  # only requests that have begun may run
    HELD = auto()  # none may


class Router:
    def __init__(
        self,
        settings: QueueSettings,
        blame: Blame,
        fail: Callable[[Job, Failure], None],
        clock: Callable[[], float],
    ) -> None:
        self.replicas: dict[int, Replica] = {}
        self.suspects: OrderedDict[int, Job] = OrderedDict()
        # While another replica is on its way, the only one is not risked on a trial.
        self.awaits_spare = False
        self.flow = Flow.OPEN
        self._settings = settings
        self._blame = blame
        self._fail = fail
        self._clock = clock
        self._unprepared: OrderedDict[int, Job] = OrderedDict()
        self._paused: dict[int, Job] = {}
        self._lines = FairLine(), FairLine()  # interactive, bulk
        self._court: Replica | None = None  # it runs suspects, and nothing else

    def add(self, job: Job) -> None:
        job.rank = Rank.BULK if job.share.is_bulk else Rank.INTERACTIVE
        if self.flow is Flow.DRAINING and job.source.standing.may_finish:
            self.add_first([job])
        elif (outside := self._outside_the_lines(job)) is None:
            self._lines[job.rank.is_bulk].add(job)
        else:
            outside[job.id] = job

    def add_first(self, jobs: list[Job]) -> None:
        for job in reversed(jobs):
            if (outside := self._outside_the_lines(job)) is None:
                self._lines[job.rank.is_bulk].add_first(job)
            else:
                outside[job.id] = job
                outside.move_to_end(job.id, last=False)

    def remove(self, job: Job) -> None:
        self._lines[job.rank.is_bulk].remove(job)
        self._unprepared.pop(job.id, None)
        self.suspects.pop(job.id, None)
        self._paused.pop(job.id, None)
        for replica in self.replicas.values():
            replica.abort(job)

    def pause(self, job: Job) -> None:
        """Take a running job back, and keep it out of the lines."""
        self.remove(job)
        self._paused[job.id] = job

    def unpause_one(self, may_resume: Callable[[Job], bool]) -> None:
        if job := next(filter(may_resume, self._paused.values()), None):
            self.add_first([self._paused.pop(job.id)])

    def free_the_cleared(self) -> None:
        cleared = [job for job in self.suspects.values() if not self._blame.is_suspect(job)]
        for job in cleared:
            del self.suspects[job.id]
        self.add_first(cleared)
        self.route()

    def drain(self, jobs: list[Job]) -> None:
        """Put those of them that wait in line before all others."""
        self.flow = Flow.DRAINING
        running = {job_id for replica in self.replicas.values() for job_id in replica.running}
        waiting = [job for job in jobs if job.plan and job.id not in running]
        for job in waiting:
            self.remove(job)
        self.add_first(waiting)
        self.route()

    def hold(self) -> None:
        self.flow = Flow.HELD
        for replica in self.replicas.values():
            self._vacate(replica, list(replica.running.values()))

    def route(self) -> None:
        if self.flow is not Flow.OPEN:
            self._route_nothing_new()
            return
        if self.suspects or self._court:
            self._hold_trial()
        if usable := self._usable():
            for line in self._lines:
                while line and (replica := self._with_room(usable, line.peek())):
                    self._send(line.pop(), replica)
            while self._unprepared:
                self._prepare(self._unprepared.popitem(last=False)[1], usable)
        if self.suspects and not self._court:
            self._hold_trial()

    def promote_bulk(self) -> None:
        """Put a few bulk jobs before all chats. Those that wait inside a worker come first."""
        usable, bulk_line = self._usable(), self._lines[True]
        wanted = sum(
            max(1, r.slots // SLOTS_PER_OVERDUE) - r.running_by_rank[Rank.OVERDUE] for r in usable
        )
        held = [job for r in usable for job in r.running.values() if job.rank.is_bulk and job.plan]
        jobs = held[: max(0, wanted)]
        while bulk_line and len(jobs) < wanted:
            jobs.append(bulk_line.pop())
        for job in jobs:
            self.remove(job)
            job.rank = Rank.OVERDUE
        self.add_first(jobs)

    def keep_overdue_slots(self) -> None:
        """While chats fill the engine, bulk work keeps the slots that it was given."""
        if all(r.room(Rank.INTERACTIVE) <= len(self._lines[False]) for r in self._usable()):
            self.promote_bulk()

    def promote_idle_keys(self) -> None:
        """A key that was past its share when its request came must not wait for a free slot."""
        usable = self._usable() if self.flow is Flow.OPEN and self._settings.tenants > 1 else []
        for line, rank in zip(self._lines, (Rank.EXPRESS, Rank.EXPRESS_BULK), strict=True):
            job = line.next_unstarted()
            if job and not job.share.running and any(r.room(rank) > 0 for r in usable):
                line.remove(job)
                line.let_pass(job.share)
                job.rank = rank
                self._send(job, idlest(usable, rank))

    def _route_nothing_new(self) -> None:
        """Prompts are still prepared, so that requests are accepted or refused."""
        if usable := self._usable():
            for line in self._lines if self.flow is Flow.DRAINING else ():
                while line.has_interrupted and (replica := self._with_room(usable, line.peek())):
                    self._send(line.pop(), replica)
            while self._unprepared:
                job = self._unprepared.popitem(last=False)[1]
                self._send(job, idlest(usable, job.rank), run=False)

    def _outside_the_lines(self, job: Job) -> OrderedDict[int, Job] | None:
        if self._blame.is_suspect(job):
            return self.suspects
        return None if job.plan else self._unprepared

    def _usable(self) -> list[Replica]:
        return [r for r in self.replicas.values() if r.takes_jobs and r is not self._court]

    def _with_room(self, usable: list[Replica], job: Job) -> Replica | None:
        if (replica := idlest(usable, job.rank)).room(job.rank) <= 0:
            return None
        return nearest(usable, job) if self._follows_prefixes else replica

    @property
    def _follows_prefixes(self) -> bool:
        return self._settings.routing == "prefix" and len(self.replicas) > 1

    def _prepare(self, job: Job, usable: list[Replica]) -> None:
        """A prompt is prepared at once, however full the engine is. With room, it also starts."""
        share, line = job.share, self._lines[job.share.is_bulk]
        replica = None
        if not job.source.prepare_only and line.is_next(share):
            if self._settings.tenants > 1 and not share.running:
                job.rank = Rank.EXPRESS_BULK if share.is_bulk else Rank.EXPRESS
            if replica := self._with_room(usable, job):
                line.let_pass(share)
        self._send(job, replica or idlest(usable, job.rank), run=replica is not None)

    def _send(self, job: Job, replica: Replica, run: bool = True) -> None:
        if self._blame.is_convicted(job):
            self._fail(job, _POISON)
        elif replica is not self._court and self._blame.is_suspect(job):
            self.suspects[job.id] = job
        elif not job.is_bound_to_weights or job.weights_epoch == replica.weights_epoch:
            self._hand_over(job, replica, run)
        elif same := self._with_weights_of(job):
            outside_the_court = [r for r in same if r is not self._court]
            self._hand_over(job, idlest(outside_the_court or same, job.rank), run)
        else:
            self._fail(job, WEIGHTS_CHANGED)

    def _with_weights_of(self, job: Job) -> list[Replica]:
        return [r for r in self.replicas.values() if r.has_weights(job.weights_epoch)]

    def _hand_over(self, job: Job, replica: Replica, run: bool) -> None:
        run = run and (job.plan is not None or not job.source.prepare_only)
        if run and not job.attempt:
            job.started_at = self._clock()
            job.share.charge(job.prompt_length)
        if run and self._follows_prefixes:
            replica.prefixes.remember(job.source.marks)
        replica.take(job, run)

    def _hold_trial(self) -> None:
        if self._court not in self.replicas.values():
            self._court = None
        for job in [job for job in self.suspects.values() if self._blame.is_convicted(job)]:
            self._fail(job, _POISON)
        while not (self._court and any(map(self._blame.is_suspect, self._court.jobs))):
            self._court = court = self._choose_court() if self.suspects else None
            if court is None:
                return
            self._vacate(court, [j for j in court.running.values() if not self._would_return(j)])
            if court.jobs:
                return
            for job in self._blame.next_group(list(self.suspects.values())):
                self._send(self.suspects.pop(job.id), court)

    def _would_return(self, job: Job) -> bool:
        """To the court, from other replicas that all lack its weights. It finishes first."""
        is_stranded = job.is_bound_to_weights and self._with_weights_of(job) == [self._court]
        return is_stranded and bool(self._usable())

    def _vacate(self, replica: Replica, jobs: list[Job]) -> None:
        for job in jobs:
            replica.abort(job)
        self.add_first([job for job in jobs if job.plan])  # the rest join with their verdicts

    def _choose_court(self) -> Replica | None:
        usable = [replica for replica in self.replicas.values() if replica.takes_jobs]
        if self._court in usable:
            return self._court
        if len(usable) == 1 and self.awaits_spare:
            return None
        return idlest(usable, Rank.BULK) if usable else None
