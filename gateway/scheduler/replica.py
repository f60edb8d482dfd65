"""The scheduler's view of one worker that has loaded its model, and the choice among several."""

from collections import deque
from collections.abc import Callable
from enum import StrEnum, auto

from gateway.scheduler.job import Job
from gateway.scheduler.kv_memory import KvMemory
from gateway.scheduler.prefixes import Prefixes, PrefixHash, RowBlocks
from shared.priority import Priority
from shared.wire import Abort, Command, Load

# Beyond its slots a worker holds the jobs that it finishes in this many steps, so that it refills
# a slot with no round trip. Any more could no longer be reordered.
STEPS_AHEAD = 3
SMOOTHING = 0.1
# A replica is overloaded when it has more than this many times the work of the idlest, plus some.
OVERLOAD_RATIO = 2
OVERLOAD_SLACK = 4
# So many prompt tokens that are yet to be computed weigh as much as one more running job.
TOKENS_PER_JOB = 512


class ReplicaState(StrEnum):
    """As /health gives it. A `Replica` has only those from `ready` to `restarting`."""

    LOADING = auto()
    READY = auto()
    STALLED = auto()  # its heartbeats are late, or report no progress
    STALE = auto()  # it has yet to load a trainer's latest weights
    RESTARTING = auto()  # its worker is gone, or only finishes its jobs; that worker never returns
    UNLOADING = auto()  # it finishes its interactive jobs, and hands back the others
    UNLOADED = auto()
    FAILED = auto()


class Replica:
    def __init__(
        self,
        slots: int,
        weights_epoch: str,
        send: Callable[[Command], None],
        max_adapters: int = 0,
        kv_tokens: int = 0,
    ) -> None:
        self.slots = slots
        self.loaded_update = ""
        self._first_epoch = weights_epoch
        self.state = ReplicaState.READY  # only `update` changes it
        self.is_stale = False
        self.load = Load(0, 0.0)
        self.prefixes = Prefixes()
        self.row_blocks = RowBlocks(kv_tokens)
        self.memory = KvMemory(kv_tokens)
        self.prefills: dict[int, float] = {}  # by job, the tokens that it has yet to compute
        self.adapters = deque[str](maxlen=max_adapters)  # that it ran last, and so has in its slots
        self.running: dict[int, Job] = {}
        self.running_by_priority = [0] * len(Priority)
        # The worker still owes a reply for these. They may have ended, and can still crash it.
        self.preparing: dict[int, Job] = {}
        self.aborting: deque[Job] = deque()
        self.send = send
        self._is_responsive = True
        self._window = slots
        self._finishes_per_step = 0.0

    def update(self, *, is_responsive: bool | None = None, retire: bool = False) -> None:
        """Call it also after a change to `is_stale`."""
        if is_responsive is not None:
            self._is_responsive = is_responsive
        if retire or self.state is ReplicaState.RESTARTING:
            self.state = ReplicaState.RESTARTING
        elif self.is_stale:
            self.state = ReplicaState.STALE
        else:
            self.state = ReplicaState.READY if self._is_responsive else ReplicaState.STALLED

    def forget_prefixes(self) -> None:
        self.prefixes, self.row_blocks = Prefixes(), RowBlocks(self.row_blocks.capacity)

    @property
    def weights_epoch(self) -> str:
        return self.loaded_update or self._first_epoch

    @property
    def takes_jobs(self) -> bool:
        return self.state is ReplicaState.READY

    def room(self, priority: Priority) -> int:
        """Jobs of a lower priority do not count, as the worker preempts them if it must."""
        return self._window - sum(self.running_by_priority[: priority + 1])

    @property
    def work(self) -> float:
        """In running jobs."""
        return len(self.running) + sum(self.prefills.values()) // TOKENS_PER_JOB

    def has_weights(self, epoch: str | None) -> bool:
        return epoch == self.weights_epoch and not self.is_stale

    @property
    def jobs(self) -> list[Job]:
        """All that the worker may be touching, oldest first."""
        jobs = {*self.preparing.values(), *self.running.values(), *self.aborting}
        return sorted(jobs, key=lambda job: job.id)

    @property
    def has_interactive_jobs(self) -> bool:
        return any(not job.tenant_usage.is_bulk for job in self.running.values())

    def note_step(self, load: Load, finishes: int) -> None:
        self.load = load
        self._finishes_per_step += SMOOTHING * (finishes - self._finishes_per_step)
        self._window = self.slots + min(self.slots, int(STEPS_AHEAD * self._finishes_per_step))

    def abort(self, job: Job) -> None:
        self.aborting.append(job)
        self.send(Abort(job.id))

    # Only `JobTable` calls these two.

    def take(self, job: Job, run: bool) -> None:
        if run:
            job.begin_attempt(self.weights_epoch)
            self.running[job.id] = job
            self.running_by_priority[job.priority] += 1
            job.tenant_usage.running += 1
            self.memory.add(job)
            if adapter := job.source.sampling.adapter_key:
                if adapter in self.adapters:
                    self.adapters.remove(adapter)
                self.adapters.append(adapter)
        if job.prepared is None:
            self.preparing[job.id] = job
        self.send(job.command(run))

    def release(self, job: Job) -> None:
        del self.running[job.id]
        self.running_by_priority[job.priority] -= 1
        job.tenant_usage.running -= 1
        self.memory.remove(job.id)
        self.prefills.pop(job.id, None)
        if job.timeline:
            job.timeline.on_release()


def idlest(replicas: list[Replica], priority: Priority) -> Replica:
    if len(replicas) == 1:
        return replicas[0]
    return max(replicas, key=lambda replica: _idleness(replica, priority))


def best_match(
    replicas: list[Replica],
    adapter: str | None,
    prefix_hashes: list[PrefixHash],
    session: int | None,
    priority: Priority,
) -> Replica:
    """Of those with room that are not overloaded: by adapter, then prompt, then session."""
    with_room = [replica for replica in replicas if replica.room(priority) > 0]
    ceiling = OVERLOAD_RATIO * min(replica.work for replica in with_room) + OVERLOAD_SLACK
    return max(
        (replica for replica in with_room if replica.work <= ceiling),
        key=lambda r: (
            adapter in r.adapters,
            r.prefixes.longest(prefix_hashes),
            r.prefixes.has_session(session),
            _idleness(r, priority),
        ),
    )


def _idleness(replica: Replica, priority: Priority) -> tuple[bool, float, int, float]:
    spare = replica.slots - replica.work
    has_room = replica.room(priority) > 0
    return has_room, spare, -len(replica.preparing), -replica.load.kv_usage
