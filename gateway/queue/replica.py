"""The queue's view of one ready worker."""

from collections import deque
from collections.abc import Callable

from gateway.queue.job import Job
from gateway.queue.prefixes import Prefixes
from shared.rank import Rank
from shared.wire import Abort, Command, Load

# Beyond its slots a worker holds the jobs that it finishes in this many steps, so that it refills
# a slot with no round trip. Any more could no longer be put in order.
STEPS_AHEAD = 3
SMOOTHING = 0.1


class Replica:
    def __init__(self, slots: int, weights_epoch: str, send: Callable[[Command], None]) -> None:
        self.slots = slots
        self.weights_epoch = weights_epoch
        self.load = Load(0, 0.0)
        self.is_responsive = True
        self.is_retiring = False
        self.lacks: set[str] = set()  # tensors that a trainer has changed, but not here
        self.prefixes = Prefixes()
        self.preparing: dict[int, Job] = {}
        self.running: dict[int, Job] = {}
        self.running_by_rank = [0] * len(Rank)
        self.aborting: deque[Job] = deque()  # until the worker confirms, they can still harm it
        self.send = send
        self._window = slots
        self._finishes_per_step = 0.0

    def room(self, rank: Rank) -> int:
        """Jobs of a later rank do not count, as the worker takes their slots if it must."""
        return self._window - sum(self.running_by_rank[: rank + 1])

    @property
    def takes_jobs(self) -> bool:
        return self.is_responsive and not self.is_retiring and not self.lacks

    def has_weights(self, epoch: str | None) -> bool:
        return epoch == self.weights_epoch and not self.lacks

    @property
    def jobs(self) -> list[Job]:
        """All that the worker may be touching, oldest first."""
        jobs = {*self.preparing.values(), *self.running.values(), *self.aborting}
        return sorted(jobs, key=lambda job: job.id)

    def note_step(self, load: Load, finishes: int) -> None:
        self.load = load
        self._finishes_per_step += SMOOTHING * (finishes - self._finishes_per_step)
        self._window = self.slots + min(self.slots, int(STEPS_AHEAD * self._finishes_per_step))

    def take(self, job: Job, run: bool) -> None:
        """Have the job prepared, if it has no plan yet, and with `run` started."""
        if run:
            job.begin_attempt(self.weights_epoch)
            self.running[job.id] = job
            self.running_by_rank[job.rank] += 1
            job.share.running += 1
        if job.plan is None:
            self.preparing[job.id] = job
        self.send(job.command(run))

    def release(self, job: Job) -> None:
        """For a job that the worker no longer runs."""
        del self.running[job.id]
        self.running_by_rank[job.rank] -= 1
        job.share.running -= 1
        if job.timeline:
            job.timeline.on_release()

    def abort(self, job: Job) -> None:
        if job.id in self.running:
            self.release(job)
            self.aborting.append(job)
            self.send(Abort(job.id))
