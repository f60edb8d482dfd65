"""Keeps jobs off the engines while a trainer changes the weights, and off any that lack them."""

from collections.abc import Callable

from gateway.scheduler.job import Job
from gateway.scheduler.replica import Replica
from gateway.scheduler.router import WEIGHTS_CHANGED, DispatchMode, Router
from gateway.scheduler.states import JobTable
from shared.errors import Failure
from shared.weight_sync import WeightVersion

FIRST_VERSION = "0"


class WeightUpdates:
    def __init__(
        self,
        jobs: JobTable,
        replicas: dict[int, Replica],
        router: Router,
        fail: Callable[[Job, Failure], None],
    ) -> None:
        self.latest: WeightVersion | None = None
        self.on_stale: Callable[[], object] = bool
        self._jobs = jobs
        self._replicas = replicas
        self._router = router
        self._fail = fail

    @property
    def latest_id(self) -> str:
        return self.latest.id if self.latest else ""

    @property
    def label(self) -> str:
        return self.latest.label if self.latest else FIRST_VERSION

    @property
    def holds_jobs(self) -> bool:
        return self._router.mode is not DispatchMode.OPEN

    @property
    def begun(self) -> list[Job]:
        """All jobs of the requests that had begun at the last `drain`."""
        return [job for job in self._jobs.live.values() if job.source.progress.may_finish]

    def drain(self) -> None:
        """Requests that have begun go on, with all their jobs."""
        if self._router.mode is DispatchMode.DRAINING:
            return
        for job in self._jobs.live.values():
            if job.attempt or job.source.progress.has_result:
                job.source.progress.may_finish = True
        self._router.mode = DispatchMode.DRAINING
        self._jobs.wait_first([job for job in self.begun if job.prepared and not job.replica])
        self._router.route()

    def hold(self) -> None:
        """Takes back what still runs."""
        self._router.mode = DispatchMode.HELD
        for replica in self._replicas.values():
            self._jobs.take_back(list(replica.running.values()))

    def open(self) -> None:
        if not self.holds_jobs:
            return
        for job in self._jobs.live.values():
            job.source.progress.may_finish = False
        self._router.mode = DispatchMode.OPEN
        self._router.route()

    def switch_to(self, version: WeightVersion | None, keeps_answers: bool = False) -> None:
        """No job may be running. A request starts again, unless part of it is given or kept."""
        self.latest = version
        for job in list(self._jobs.live.values()):
            if keeps_answers and job.source.progress.tells_versions:
                job.weights_epoch = self.latest_id
            elif job.source.progress.has_result:
                self._fail(job, WEIGHTS_CHANGED)
        for replica in self._replicas.values():
            self.review(replica)

    def review(self, replica: Replica) -> None:
        replica.is_stale = replica.loaded_update != self.latest_id
        replica.update()
        if replica.is_stale:
            self.on_stale()
