"""Places the rows of batches so that a prefix which they share is computed once, on one replica.

The first row to reach a replica with a prefix is its leader. The others are held until the leader
has its first token, and then follow it there.
"""

from collections import Counter

from gateway.scheduler.job import Job, JobState
from gateway.scheduler.prefixes import BLOCK_TOKENS
from gateway.scheduler.replica import OVERLOAD_RATIO, OVERLOAD_SLACK, TOKENS_PER_JOB, Replica
from gateway.scheduler.states import JobTable

# A follower waits in its engine behind the prefills that were sent before it. If those filled the
# cache, they would evict its prefix, so they may take only this part of it.
PREFILLS_AHEAD = 0.25


def may_share(job: Job) -> bool:
    return job.source.queue_context.is_batch_row and job.expected_prompt_tokens >= BLOCK_TOKENS


class SharedPrefixes:
    def __init__(self, jobs: JobTable) -> None:
        self._jobs = jobs
        self._held: dict[tuple[Replica, int], list[Job]] = {}  # by the leader's replica and id
        self._counts = Counter[Replica]()

    def homes(self, job: Job, usable: list[Replica]) -> list[Replica]:
        """Those with the most of its prefix, the best first. If all are overloaded, the idlest."""
        known = {replica: replica.row_blocks.count(job.blocks) for replica in usable}
        if not (most := max(known.values())):
            return []
        load = {replica: replica.work + self._counts[replica] for replica in usable}
        idlest = min(usable, key=load.__getitem__)
        cost = (most - known[idlest]) * BLOCK_TOKENS / TOKENS_PER_JOB
        ceiling = OVERLOAD_RATIO * (load[idlest] + cost) + OVERLOAD_SLACK
        homes = [
            replica for replica in usable if known[replica] == most and load[replica] <= ceiling
        ]
        homes.sort(key=lambda r: (_leader(job, r) is not None, r.room(job.priority) <= 0, load[r]))
        return homes or [idlest]

    def has_room_to_prefill(self, job: Job, replica: Replica) -> bool:
        if not self._counts[replica] or 2 * replica.row_blocks.count(job.blocks) > len(job.blocks):
            return True
        return sum(replica.prefills.values()) < PREFILLS_AHEAD * replica.row_blocks.capacity

    def hold(self, job: Job, replica: Replica) -> bool:
        """Does so if the replica is still computing a part of its prompt for another row."""
        if (leader := _leader(job, replica)) is None:
            return False
        self._jobs.move(job, JobState.HELD)
        self._held.setdefault((replica, leader), []).append(job)
        self._counts[replica] += 1
        return True

    def note_start(self, job: Job, replica: Replica) -> None:
        cached = BLOCK_TOKENS * replica.row_blocks.count(job.blocks)
        replica.prefills[job.id] = job.expected_prompt_tokens - cached
        replica.row_blocks.add(job.blocks, job.id)

    def release(self) -> None:
        """Queue the rows whose leader has its first token, or has left its replica."""
        for replica, leader in list(self._held):
            if leader not in replica.prefills or not replica.takes_jobs:
                followers = self._held.pop((replica, leader))
                self._counts -= Counter({replica: len(followers)})
                for job in followers:
                    if job.state is JobState.HELD:
                        self._jobs.wait(job)


def _leader(job: Job, replica: Replica) -> int | None:
    first = replica.row_blocks.first_job(job.blocks)
    return first if first in replica.prefills else None
