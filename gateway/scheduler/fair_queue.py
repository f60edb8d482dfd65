"""The jobs of one class that wait for an engine, in an order that is fair between tenants.

The tenant that has been served the fewest tokens goes next, as in the Virtual Token Counter of
Sheng et al., "Fairness in Serving Large Language Models" (2024).
"""

import heapq
from collections import OrderedDict

from sortedcontainers import SortedDict

from gateway.scheduler.job import Job
from gateway.scheduler.tenant import TenantUsage


class FairQueue:
    def __init__(self) -> None:
        self.deferred: dict[int, Job] = {}  # they are behind all other jobs of their tenants
        self._length = 0
        self._interrupted: OrderedDict[int, Job] = OrderedDict()  # they have had their turn
        self._jobs: dict[TenantUsage, SortedDict[tuple[bool, int, int], Job]] = {}
        # Each tenant above is in one of these. The heap has its count as it was: counts only grow.
        self._turns: list[tuple[float, int, TenantUsage]] = []
        self._skipped: set[TenantUsage] = set()
        self._level = 0.0  # the count of the tenant whose turn came last

    def __len__(self) -> int:
        return self._length

    @property
    def has_interrupted(self) -> bool:
        return bool(self._interrupted)

    def add(self, job: Job, first: bool) -> None:
        usage = job.tenant_usage
        self._length += 1
        if first:
            self._interrupted[job.id] = job
            self._interrupted.move_to_end(job.id, last=False)
            return
        if not self._jobs.get(usage):
            self._forfeit_idle_time(usage)
        if usage not in self._jobs or usage in self._skipped:
            self._skipped.discard(usage)
            heapq.heappush(self._turns, (usage.served, id(usage), usage))
        if usage not in self._jobs:
            self._jobs[usage] = SortedDict()
        self._jobs[usage][self._place(job)] = job

    def remove(self, job: Job) -> None:
        self._length -= 1
        if not self._interrupted.pop(job.id, None):
            del self._jobs[job.tenant_usage][self._place(job)]
            self.deferred.pop(job.id, None)

    def set_deferred(self, job: Job, is_deferred: bool) -> None:
        jobs = self._jobs[job.tenant_usage]
        del jobs[self._place(job)]
        if is_deferred:
            self.deferred[job.id] = job
        else:
            del self.deferred[job.id]
        jobs[self._place(job)] = job

    def skip_tenant(self) -> None:
        """Leave out the one whose turn it is, until it adds a job or `reconsider` is called."""
        self._skipped.add(heapq.heappop(self._turns)[2])

    def reconsider(self) -> None:
        while self._skipped:
            usage = self._skipped.pop()
            heapq.heappush(self._turns, (usage.served, id(usage), usage))

    def peek(self) -> Job | None:
        if self._interrupted:
            return next(iter(self._interrupted.values()))
        return self.next_unstarted()

    def take_turn(self) -> Job:
        """The next job, which the caller must now move to another state."""
        job = self.peek()
        assert job
        if job.id not in self._interrupted:
            self._level = max(self._level, job.tenant_usage.served)
        return job

    def next_unstarted(self) -> Job | None:
        usage = self._least_served()
        return self._jobs[usage].peekitem(0)[1] if usage else None

    def is_next(self, usage: TenantUsage) -> bool:
        """Whether a new job of this tenant would wait for no other."""
        least = self._least_served()
        return least is None or (not self._jobs.get(usage) and usage.served <= least.served)

    def note_direct_start(self, usage: TenantUsage) -> None:
        """For a job that starts without waiting."""
        self._forfeit_idle_time(usage)
        self._level = max(self._level, usage.served)

    def _forfeit_idle_time(self, usage: TenantUsage) -> None:
        """A tenant saves up nothing while it asks for nothing."""
        least = self._least_served()
        usage.served = max(usage.served, least.served if least else self._level)

    def _least_served(self) -> TenantUsage | None:
        while self._turns:
            served, tie, usage = self._turns[0]
            if not self._jobs[usage]:
                heapq.heappop(self._turns)
                del self._jobs[usage]
            elif served < usage.served:
                heapq.heapreplace(self._turns, (usage.served, tie, usage))
            else:
                return usage
        return None

    def _place(self, job: Job) -> tuple[bool, int, int]:
        return job.id in self.deferred, job.source.queue_context.client_priority, job.id
