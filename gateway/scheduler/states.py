"""The states of a job, and the one class that moves jobs between them."""

from collections import OrderedDict
from collections.abc import Callable

from gateway.scheduler.fair_queue import FairQueue
from gateway.scheduler.job import Job, JobState
from gateway.scheduler.replica import Replica
from shared.priority import Priority

NEW, UNPREPARED, FOLLOWING, PREPARING, QUEUED, HELD, RUNNING, QUARANTINED, PAUSED, ENDED = JobState

TRANSITIONS = {
    NEW: {UNPREPARED, FOLLOWING, QUEUED, QUARANTINED},
    UNPREPARED: {PREPARING, RUNNING, QUARANTINED, ENDED},
    FOLLOWING: {QUEUED, QUARANTINED, ENDED},
    PREPARING: {UNPREPARED, QUEUED, QUARANTINED, ENDED},
    QUEUED: {QUEUED, HELD, RUNNING, QUARANTINED, ENDED},
    HELD: {QUEUED, QUARANTINED, ENDED},
    RUNNING: {UNPREPARED, PREPARING, QUEUED, QUARANTINED, PAUSED, ENDED},
    QUARANTINED: {UNPREPARED, PREPARING, QUEUED, RUNNING, QUARANTINED, ENDED},
    PAUSED: {QUEUED, QUARANTINED, ENDED},
    ENDED: set(),
}


class JobTable:
    """Others read its containers, and only it changes them or a job's `state`."""

    def __init__(self, is_suspect: Callable[[Job], bool]) -> None:
        self.live: dict[int, Job] = {}  # all that have not ended
        self.queues = self.interactive, self.bulk = FairQueue(), FairQueue()
        self.waiting = {
            state: OrderedDict[int, Job]() for state in (UNPREPARED, HELD, QUARANTINED, PAUSED)
        }
        self._is_suspect = is_suspect

    def wait(self, job: Job, priority: Priority | None = None, *, first: bool = False) -> None:
        """Have the job wait for a worker, with `first` before all others."""
        state = QUARANTINED if self._is_suspect(job) else QUEUED if job.prepared else UNPREPARED
        self.move(job, state, priority, first=first)

    def wait_first(self, jobs: list[Job], priority: Priority | None = None) -> None:
        for job in reversed(jobs):
            self.wait(job, priority, first=True)

    def take_back(self, running: list[Job]) -> None:
        for job in running:
            job.abort()
            if not job.prepared:  # it is queued when its worker has prepared it
                self.move(job, PREPARING)
        self.wait_first([job for job in running if job.prepared])

    def reconsider(self) -> None:
        """There may now be KV memory for jobs that were passed over."""
        self.interactive.reconsider()
        self.bulk.reconsider()

    def send(self, job: Job, replica: Replica, priority: Priority, run: bool) -> None:
        """Have the replica prepare the job if it needs that, and with `run` start it."""
        self.move(job, RUNNING if run else PREPARING, priority)
        job.replica = replica if run else None
        replica.take(job, run)

    def move(
        self, job: Job, state: JobState, priority: Priority | None = None, *, first: bool = False
    ) -> None:
        """To take a job from a worker that still runs it, call its `abort` first."""
        assert state in TRANSITIONS[job.state], f"a job cannot go from {job.state} to {state}"
        if job.state is NEW:
            self.live[job.id] = job
        elif job.replica:
            job.replica.release(job)
            job.replica = None
            self.reconsider()
        elif job.state is QUEUED:
            self.queues[job.priority.is_bulk].remove(job)
        elif job.state in self.waiting:
            del self.waiting[job.state][job.id]

        job.state, job.priority = state, job.priority if priority is None else priority

        if state is ENDED:
            del self.live[job.id]
        elif state is QUEUED:
            self.queues[job.priority.is_bulk].add(job, first)
        elif state in self.waiting:
            self.waiting[state][job.id] = job
            self.waiting[state].move_to_end(job.id, last=not first)
