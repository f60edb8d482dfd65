"""Keeps jobs off the engines while a trainer changes the weights, and off any that missed it."""

from collections.abc import Callable

from gateway.scheduler.job import Job
from gateway.scheduler.replica import Replica
from gateway.scheduler.router import WEIGHTS_CHANGED, DispatchMode, Router
from gateway.scheduler.states import JobTable
from shared.errors import ErrorCode, Failure

_ABANDONED = Failure(
    ErrorCode.WEIGHTS_STALE,
    "The trainer began a weight update, and has not ended it with /reset_prefix_cache/.",
)


class WeightUpdates:
    def __init__(
        self,
        jobs: JobTable,
        replicas: dict[int, Replica],
        router: Router,
        fail: Callable[[Job, Failure], None],
    ) -> None:
        self.obstacle: Failure | None = None  # why no request can be served
        self._jobs = jobs
        self._replicas = replicas
        self._router = router
        self._fail = fail
        self.changed: set[str] = set()  # since the server started
        self.count = 0
        self._has_changes = self._is_abandoned = False

    @property
    def is_open(self) -> bool:
        return self._router.mode is not DispatchMode.OPEN

    @property
    def is_drained(self) -> bool:
        return not any(job.source.progress.may_finish for job in self._jobs.live.values())

    @property
    def staleness(self) -> Failure | None:
        """Set while any replica lacks the trainer's weights."""
        missing = next(filter(None, (r.missing_tensors for r in self._replicas.values())), None)
        if self.changed and not self._replicas:
            missing = self.changed  # as the next worker will
        if not missing:
            return None
        return Failure(
            ErrorCode.WEIGHTS_STALE,
            "A worker restarted or an update broke off, so a replica lacks the trainer's weights: "
            f"{len(missing)} tensors, such as {min(missing)}. "
            "Call /init_communicator/, and send them.",
        )

    def on_hello(self, replica: Replica) -> None:
        replica.missing_tensors = set(self.changed)
        self.review()

    def restore(self, changed: set[str], count: int, is_open: bool) -> None:
        """As the last front left them."""
        self.changed, self.count, self._has_changes = changed, count, is_open
        if is_open:
            self.hold()
        self.review()

    def drain(self) -> None:
        """Requests that have begun go on, with all their jobs."""
        for job in self._jobs.live.values():
            if job.attempt or job.source.progress.has_result:
                job.source.progress.may_finish = True
        self._router.mode = DispatchMode.DRAINING
        begun = [job for job in self._jobs.live.values() if job.source.progress.may_finish]
        self._jobs.wait_first([job for job in begun if job.prepared and not job.replica])
        self._router.route()

    def hold(self) -> None:
        """Takes back what still runs. A request starts again later, unless part of it is given."""
        self.count += 1
        self._router.mode = DispatchMode.HELD
        for replica in self._replicas.values():
            self._jobs.take_back(list(replica.running.values()))
        for job in list(self._jobs.live.values()):
            job.source.progress.may_finish = False
            if job.source.progress.has_result:
                self._fail(job, WEIGHTS_CHANGED)
        self.review()

    def note_tensor(self, name: str, receivers: list[Replica]) -> None:
        self.changed.add(name)
        self._has_changes = True
        for replica in self._replicas.values():
            if replica in receivers:
                replica.missing_tensors.discard(name)
                replica.weights_epoch = f"update {self.count}"
            else:
                replica.missing_tensors.add(name)
            replica.update()

    def set_abandoned(self, is_abandoned: bool) -> None:
        """The update stays open, but requests no longer wait for its end."""
        self._is_abandoned = is_abandoned and self.is_open
        self.review()

    def end(self, is_whole: bool) -> None:
        for replica in self._replicas.values() if self._has_changes else ():
            replica.forget_prefixes()
            if not is_whole:
                replica.missing_tensors = set(self.changed)
        self._has_changes = self._is_abandoned = False
        self._router.mode = DispatchMode.OPEN
        self.review()
        self._router.route()

    def review(self) -> None:
        for replica in self._replicas.values():
            replica.update()
        can_serve = self.is_open or any(
            not replica.missing_tensors for replica in self._replicas.values()
        )
        self.obstacle = _ABANDONED if self._is_abandoned else None if can_serve else self.staleness
        if self.obstacle:
            for job in list(self._jobs.live.values()):
                self._fail(job, self.obstacle)
