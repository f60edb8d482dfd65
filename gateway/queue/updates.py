"""Keeps jobs off the engines while a trainer changes the weights, and off any that missed it."""

from collections.abc import Callable

from gateway.queue.job import Job
from gateway.queue.prefixes import Prefixes
from gateway.queue.replica import Replica
from gateway.queue.router import WEIGHTS_CHANGED, Flow, Router
from shared.errors import ErrorCode, Failure

_ABANDONED = Failure(
    ErrorCode.WEIGHTS_STALE,
    "The trainer began a weight update, and has not ended it with /reset_prefix_cache/.",
)


class Updates:
    def __init__(
        self, router: Router, jobs: dict[int, Job], fail: Callable[[Job, Failure], None]
    ) -> None:
        self.obstacle: Failure | None = None  # why no request can be served
        self._router = router
        self._replicas = router.replicas
        self._jobs = jobs
        self._fail = fail
        self._changed: set[str] = set()  # since the server started
        self._count = 0
        self._has_changes = self._is_abandoned = False

    @property
    def is_open(self) -> bool:
        return self._router.flow is not Flow.OPEN

    @property
    def is_drained(self) -> bool:
        return not any(job.source.standing.may_finish for job in self._jobs.values())

    @property
    def staleness(self) -> Failure | None:
        """Set while any replica lacks the trainer's weights."""
        lacks = next((r.lacks for r in self._replicas.values() if r.lacks), None)
        if self._changed and not self._replicas:
            lacks = self._changed  # as the next worker will
        if not lacks:
            return None
        return Failure(
            ErrorCode.WEIGHTS_STALE,
            "A worker restarted or an update broke off, so a replica lacks the trainer's weights: "
            f"{len(lacks)} tensors, such as {min(lacks)}. Call /init_communicator/, and send them.",
        )

    def on_hello(self, replica: Replica) -> None:
        replica.lacks = set(self._changed)
        self.review()

    def drain(self) -> None:
        """Requests that have begun go on, with all their jobs."""
        for job in self._jobs.values():
            if job.attempt or job.source.standing.has_result:
                job.source.standing.may_finish = True
        self._router.drain([job for job in self._jobs.values() if job.source.standing.may_finish])

    def hold(self) -> None:
        """Takes back what still runs. A request starts again later, unless part of it is given."""
        self._count += 1
        self._router.hold()
        for job in list(self._jobs.values()):
            job.source.standing.may_finish = False
            if job.source.standing.has_result:
                self._fail(job, WEIGHTS_CHANGED)
        self.review()

    def note_tensor(self, name: str, receivers: list[Replica]) -> None:
        self._changed.add(name)
        self._has_changes = True
        for replica in self._replicas.values():
            if replica in receivers:
                replica.lacks.discard(name)
                replica.weights_epoch = f"update {self._count}"
            else:
                replica.lacks.add(name)

    def set_abandoned(self, is_abandoned: bool) -> None:
        """The update stays open, but requests no longer wait for its end."""
        self._is_abandoned = is_abandoned and self.is_open
        self.review()

    def end(self, is_whole: bool) -> None:
        for replica in self._replicas.values() if self._has_changes else ():
            replica.prefixes = Prefixes()
            if not is_whole:
                replica.lacks = set(self._changed)
        self._has_changes = self._is_abandoned = False
        self._router.flow = Flow.OPEN
        self.review()
        self._router.route()

    def review(self) -> None:
        can_serve = self.is_open or any(not replica.lacks for replica in self._replicas.values())
        self.obstacle = _ABANDONED if self._is_abandoned else None if can_serve else self.staleness
        if self.obstacle:
            for job in list(self._jobs.values()):
                self._fail(job, self.obstacle)
