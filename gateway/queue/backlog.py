"""Counts what one model's queue holds, and refuses what would be too much."""

import math
from collections import Counter
from dataclasses import dataclass

from gateway.queue.job import Job
from gateway.queue.share import Share
from gateway.queue.tenant import Claim, Tenant
from gateway.quota import Quota
from gateway.settings import QueueSettings
from shared.errors import ErrorCode, RequestError, invalid

# The part of each limit that bulk work may fill.
BULK_PART = 0.8


@dataclass(slots=True)
class Held:
    jobs: int = 0
    unread_tokens: int = 0  # of prompts that have no answering token yet


class Backlog:
    def __init__(self, settings: QueueSettings) -> None:
        self.held = self.interactive, self.bulk = Held(), Held()
        self.refusals = Counter(max_num_queued_reqs=0, max_num_queued_tokens=0)
        self._shares: dict[tuple[Tenant, bool], Share] = {}
        self.slots = 0  # as they were when a worker last came, so an outage refuses nobody
        self._settings = settings
        self._jobs = Quota(settings.max_jobs, settings.tenants)
        self._tokens = Quota(settings.max_tokens, settings.tenants)
        self._most_bulk_tokens = self._tokens.most_for_one(BULK_PART * settings.max_tokens)

    def require_fit(self, claim: Claim, job_count: int) -> None:
        """A request that an empty queue would refuse must not be told to try again."""
        limit = self.slots + int((BULK_PART if claim.is_bulk else 1) * self._settings.max_jobs)
        if job_count > limit:
            raise invalid(
                "n", f"The request has {job_count} sequences, and the queue holds {limit}."
            )

    def require_room(self, claim: Claim, job_count: int, tokens: int) -> None:
        share, part = self._share(claim), BULK_PART if claim.is_bulk else 1
        max_jobs, max_tokens = self._settings.max_jobs, self._settings.max_tokens
        ahead = self._jobs.total if claim.is_bulk else self.interactive.jobs
        starts_at_once = ahead + job_count <= self.slots
        limit = self.slots + part * max_jobs
        if not starts_at_once and not _fits(self._jobs, share, job_count, limit):
            raise self._refusal(claim, "max_num_queued_reqs", f"{max_jobs} sequences")
        if not _fits(self._tokens, share, max(1, tokens), part * max_tokens):
            raise self._refusal(claim, "max_num_queued_tokens", f"{max_tokens} prompt tokens")

    def has_jobs_of_others(self, tenant: Tenant) -> bool:
        return any(share.jobs and share.tenant is not tenant for share in self._shares.values())

    def waiting(self) -> list[int]:
        """The interactive and the bulk jobs that no worker has been told to run."""
        counts = [0, 0]
        for share in self._shares.values():
            counts[share.is_bulk] += share.jobs - share.running
        return counts

    def add(self, job: Job) -> None:
        job.share = self._share(job.source.claim)
        job.share.jobs += 1
        self._held(job).jobs += 1
        self._jobs.add(job.share, 1)

    def remove(self, job: Job) -> None:
        self.set_unread(job, 0)
        job.share.jobs -= 1
        self._held(job).jobs -= 1
        self._jobs.add(job.share, -1)

    def set_unread(self, job: Job, tokens: int) -> None:
        change, job.unread_tokens, share = tokens - job.unread_tokens, tokens, job.share
        if not change:
            return
        share.unread_tokens += change
        self._held(job).unread_tokens += change
        # Bulk work that has passed its part must not shut interactive requests out by that.
        counted = min(share.unread_tokens, self._most_bulk_tokens if share.is_bulk else math.inf)
        self._tokens.add(share, int(counted) - self._tokens.held[share])

    def _held(self, job: Job) -> Held:
        return self.held[job.share.is_bulk]

    def _share(self, claim: Claim) -> Share:
        if (key := (claim.tenant, claim.is_bulk)) not in self._shares:
            self._shares[key] = Share(*key)
        return self._shares[key]

    def _refusal(self, claim: Claim, reason: str, limit: str) -> RequestError:
        self.refusals[reason] += 1
        claim.tenant.refusals += 1
        whom = "bulk work" if claim.is_bulk else "this request"
        shared = ", of which this key has its share" if self._settings.tenants > 1 else ""
        message = f"The queue is full for {whom}: its limit is {limit} in all{shared}."
        return RequestError(ErrorCode.QUEUE_FULL, f"{message} Try again later.")


def _fits(quota: Quota, share: Share, amount: int, limit: float) -> bool:
    """A request larger than a key's share still gets into a queue that is otherwise empty."""
    return quota.has_room(share, amount, limit) or (
        not quota.held[share] and quota.has_room(share, quota.most_for_one(limit), limit)
    )
