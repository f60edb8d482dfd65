"""Runs the jobs that are suspected of crashing workers on one replica, apart from all others."""

from collections.abc import Callable, Iterator

from gateway.scheduler.crashes import CrashTracker
from gateway.scheduler.job import Job, JobState
from gateway.scheduler.replica import Replica, idlest
from gateway.scheduler.states import JobTable
from shared.errors import ErrorCode, Failure
from shared.priority import Priority

_POISON = Failure(
    ErrorCode.POISON_REQUEST,
    "This request stopped the engine again and again, also when it ran alone.",
)


class Quarantine:
    def __init__(
        self,
        jobs: JobTable,
        replicas: dict[int, Replica],
        crashes: CrashTracker,
        fail: Callable[[Job, Failure], None],
    ) -> None:
        self.replica: Replica | None = None
        self.suspects = jobs.waiting[JobState.QUARANTINED]
        # While another replica is on its way, the only one is not put at risk.
        self.awaits_spare = False
        self._jobs = jobs
        self._replicas = replicas
        self._crashes = crashes
        self._fail = fail

    def intercepts(self, job: Job, replica: Replica) -> bool:
        """True if the job must not go to that replica. It has then been failed or held."""
        if self._crashes.is_poison(job):
            self._fail(job, _POISON)
        elif replica is not self.replica and self._crashes.is_suspect(job):
            self._jobs.move(job, JobState.QUARANTINED)
        else:
            return False
        return True

    def release_cleared(self) -> None:
        cleared = [job for job in self.suspects.values() if not self._crashes.is_suspect(job)]
        self._jobs.wait_first(cleared)

    def next_runs(self) -> Iterator[tuple[Job, Replica]]:
        """The suspects to send now. The caller sends each before it asks for the next."""
        if self.replica not in self._replicas.values():
            self.replica = None
        for job in [job for job in self.suspects.values() if self._crashes.is_poison(job)]:
            self._fail(job, _POISON)
        while not (self.replica and any(map(self._crashes.is_suspect, self.replica.jobs))):
            self.replica = replica = self._choose_replica() if self.suspects else None
            if replica is None:
                return
            self._jobs.take_back([j for j in replica.running.values() if self._can_move(j)])
            if replica.jobs:
                return
            for job in self._crashes.next_group(list(self.suspects.values())):
                yield job, replica

    def _can_move(self, job: Job) -> bool:
        """A stream would come straight back if other replicas take jobs but lack its weights."""
        others = [replica for replica in self._replicas.values() if replica is not self.replica]
        return not (
            job.is_bound_to_weights
            and any(replica.takes_jobs for replica in others)
            and not any(replica.has_weights(job.weights_epoch) for replica in others)
        )

    def _choose_replica(self) -> Replica | None:
        usable = [replica for replica in self._replicas.values() if replica.takes_jobs]
        if self.replica in usable:
            return self.replica
        if len(usable) == 1 and self.awaits_spare:
            return None
        return idlest(usable, Priority.BULK) if usable else None
