"""The queue's view of one ready worker."""

from collections import deque
from collections.abc import Callable

from gateway.queue.job import Job
from shared.wire import Abort, Command, Load

# Jobs sent per slot. The surplus waits in the engine, which refills a slot with no round trip.
WINDOW_PER_SLOT = 2


class Replica:
    def __init__(self, slots: int, weights_epoch: str, send: Callable[[Command], None]) -> None:
        self.window = WINDOW_PER_SLOT * slots
        self.weights_epoch = weights_epoch
        self.load = Load(slots, 0.0)
        self.is_responsive = True
        self.is_retiring = False
        self.preparing: dict[int, Job] = {}
        self.running: dict[int, Job] = {}
        self.aborting: deque[Job] = deque()  # until the worker confirms, they can still harm it
        self._send = send

    @property
    def room(self) -> int:
        return self.window - len(self.running)

    @property
    def takes_jobs(self) -> bool:
        return self.is_responsive and not self.is_retiring

    @property
    def jobs(self) -> list[Job]:
        """All that the worker may be touching, oldest first."""
        jobs = {*self.preparing.values(), *self.running.values(), *self.aborting}
        return sorted(jobs, key=lambda job: job.id)

    def take(self, job: Job, run: bool = True) -> None:
        """Have the job prepared, if it has no plan yet, and with `run` started."""
        if run := run and (job.plan is not None or not job.source.prepare_only):
            job.begin_attempt(self.weights_epoch)
            self.running[job.id] = job
        if job.plan is None:
            self.preparing[job.id] = job
        self._send(job.command(run))

    def abort(self, job: Job) -> None:
        if self.running.pop(job.id, None):
            self.aborting.append(job)
            self._send(Abort(job.id))
