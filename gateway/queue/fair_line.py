"""The jobs of one class that wait for an engine, in an order that is fair between tenants.

The tenant that has been served the fewest tokens goes next, as in the Virtual Token Counter of
Sheng et al., "Fairness in Serving Large Language Models" (2024).
"""

import heapq
from collections import OrderedDict

from sortedcontainers import SortedDict

from gateway.queue.job import Job
from gateway.queue.share import Share


class FairLine:
    def __init__(self) -> None:
        self._length = 0
        self._interrupted: OrderedDict[int, Job] = OrderedDict()  # they have had their turn
        self._jobs: dict[Share, SortedDict[tuple[int, int], Job]] = {}
        # One entry for each share above, with its count as it was: counts only grow.
        self._turns: list[tuple[float, int, Share]] = []
        self._level = 0.0  # the count of the share whose turn came last

    def __len__(self) -> int:
        return self._length

    @property
    def has_interrupted(self) -> bool:
        return bool(self._interrupted)

    def add(self, job: Job) -> None:
        share = job.share
        if not self._jobs.get(share):
            self._lift(share)
        if share not in self._jobs:
            self._jobs[share] = SortedDict()
            heapq.heappush(self._turns, (share.served, id(share), share))
        self._jobs[share][_place(job)] = job
        self._length += 1

    def add_first(self, job: Job) -> None:
        self._interrupted[job.id] = job
        self._interrupted.move_to_end(job.id, last=False)
        self._length += 1

    def remove(self, job: Job) -> None:
        own = self._jobs.get(job.share)
        if self._interrupted.pop(job.id, None) or (own and own.pop(_place(job), None)):
            self._length -= 1

    def peek(self) -> Job:
        if self._interrupted:
            return next(iter(self._interrupted.values()))
        share = self._least_served()
        assert share
        return self._jobs[share].peekitem(0)[1]

    def pop(self) -> Job:
        job = self.peek()
        if job.id not in self._interrupted:
            self._level = max(self._level, job.share.served)
        self.remove(job)
        return job

    def next_unstarted(self) -> Job | None:
        share = self._least_served()
        return self._jobs[share].peekitem(0)[1] if share else None

    def is_next(self, share: Share) -> bool:
        """Whether a new job of this share would wait for no other."""
        least = self._least_served()
        return least is None or (not self._jobs.get(share) and share.served <= least.served)

    def let_pass(self, share: Share) -> None:
        """For a job that starts without waiting."""
        self._lift(share)
        self._level = max(self._level, share.served)

    def _lift(self, share: Share) -> None:
        """A tenant saves up nothing while it asks for nothing."""
        least = self._least_served()
        share.served = max(share.served, least.served if least else self._level)

    def _least_served(self) -> Share | None:
        while self._turns:
            served, tie, share = self._turns[0]
            if not self._jobs[share]:
                heapq.heappop(self._turns)
                del self._jobs[share]
            elif served < share.served:
                heapq.heapreplace(self._turns, (share.served, tie, share))
            else:
                return share
        return None


def _place(job: Job) -> tuple[int, int]:
    return job.source.claim.priority, job.id
