"""Counts what each key takes of one model's queue and engine, and refuses too much."""

import math
from collections import Counter
from dataclasses import dataclass

from gateway.config.schema import QueueConfig
from gateway.quota import KeyCount, Quota
from gateway.scheduler.job import Job
from gateway.scheduler.tenant import QueueContext, Tenant, TenantUsage
from shared.errors import ErrorCode, RequestError, invalid

# The part of each limit that bulk work may fill.
BULK_PART = 0.8
GRAMMAR_SECONDS = 2
# What is counted falls by this much each second, so slow grammars get that part of the time.
GRAMMAR_DECAY = 0.25
_MICROSECONDS = 10**6


@dataclass(slots=True)
class QueueDepth:
    jobs: int = 0
    uncomputed_tokens: int = 0  # of prompts whose prefill has not ended


class AdmissionControl:
    def __init__(self, config: QueueConfig, tenants: KeyCount) -> None:
        self.depths = self.interactive, self.bulk = QueueDepth(), QueueDepth()
        self.refusals = Counter(max_num_queued_reqs=0, max_num_queued_tokens=0)
        self._usages: dict[tuple[Tenant, bool], TenantUsage] = {}
        self._with_jobs: set[TenantUsage] = set()
        self.slots = 0  # as they were when a worker last came, so an outage refuses nobody
        self._tenants = tenants
        self._jobs = Quota(config.max_num_queued_reqs, tenants)
        self._tokens = Quota(config.max_num_queued_tokens, tenants)

    def require_fit(self, queue_context: QueueContext, job_count: int) -> None:
        """A request that an empty queue would refuse must not be told to try again."""
        limit = self.slots + int((BULK_PART if queue_context.is_bulk else 1) * self._jobs.limit)
        if job_count > limit:
            raise invalid(
                "n", f"The request has {job_count} sequences, and the queue holds {limit}."
            )

    def require_room(self, queue_context: QueueContext, job_count: int, tokens: int) -> None:
        usage, part = self._usage(queue_context), BULK_PART if queue_context.is_bulk else 1
        max_jobs, max_tokens = self._jobs.limit, self._tokens.limit
        ahead = self._jobs.total if queue_context.is_bulk else self.interactive.jobs
        starts_at_once = ahead + job_count <= self.slots
        limit = self.slots + part * max_jobs
        if not starts_at_once and not _fits(self._jobs, usage, job_count, limit):
            raise self._refusal(queue_context, "max_num_queued_reqs", f"{max_jobs} sequences")
        if not _fits(self._tokens, usage, max(1, tokens), part * max_tokens):
            raise self._refusal(
                queue_context, "max_num_queued_tokens", f"{max_tokens} prompt tokens"
            )

    def has_jobs_of_others(self, tenant: Tenant) -> bool:
        return any(usage.tenant is not tenant for usage in self._with_jobs)

    def forget(self, tenant: Tenant) -> None:
        for is_bulk in (False, True):
            self._usages.pop((tenant, is_bulk), None)

    def waiting(self) -> list[int]:
        """The interactive and the bulk jobs that no worker has been told to run."""
        counts = [0, 0]
        for usage in self._with_jobs:
            counts[usage.is_bulk] += usage.jobs - usage.running
        return counts

    def add(self, job: Job) -> None:
        job.tenant_usage = self._usage(job.source.queue_context)
        job.tenant_usage.jobs += 1
        self._with_jobs.add(job.tenant_usage)
        self._depth(job).jobs += 1
        self._jobs.add(job.tenant_usage, 1)

    def remove(self, job: Job) -> None:
        self.set_uncomputed(job, 0)
        job.tenant_usage.jobs -= 1
        if not job.tenant_usage.jobs:
            self._with_jobs.remove(job.tenant_usage)
        self._depth(job).jobs -= 1
        self._jobs.add(job.tenant_usage, -1)

    def set_uncomputed(self, job: Job, tokens: int) -> None:
        change, job.uncomputed_tokens, usage = (
            tokens - job.uncomputed_tokens,
            tokens,
            job.tenant_usage,
        )
        if not change:
            return
        usage.uncomputed_tokens += change
        self._depth(job).uncomputed_tokens += change
        counted, quota = usage.uncomputed_tokens, self._tokens
        if usage.is_bulk:  # having passed its part, it must not shut interactive requests out
            counted = min(counted, quota.most_for_one(BULK_PART * quota.limit))
        quota.add(usage, counted - quota.held[usage])

    def _depth(self, job: Job) -> QueueDepth:
        return self.depths[job.tenant_usage.is_bulk]

    def _usage(self, queue_context: QueueContext) -> TenantUsage:
        if (key := (queue_context.tenant, queue_context.is_bulk)) not in self._usages:
            self._usages[key] = TenantUsage(*key)
        return self._usages[key]

    def _refusal(self, queue_context: QueueContext, reason: str, limit: str) -> RequestError:
        self.refusals[reason] += 1
        queue_context.tenant.note_refusal()
        whom = "bulk work" if queue_context.is_bulk else "this request"
        shared = ", of which this key has its share" if self._tenants() > 1 else ""
        message = f"The queue is full for {whom}: its limit is {limit} in all{shared}."
        return RequestError(ErrorCode.QUEUE_FULL, f"{message} Try again later.")


def _fits(quota: Quota, usage: TenantUsage, amount: int, limit: float) -> bool:
    """A request larger than a key's share still gets into a queue that is otherwise empty."""
    return quota.has_room(usage, amount, limit) or (
        not quota.held[usage] and quota.has_room(usage, quota.most_for_one(limit), limit)
    )


class GrammarTime:
    """The time for which each key's slow grammars have held up the engine's steps."""

    def __init__(self, tenants: KeyCount) -> None:
        self._quota = Quota(GRAMMAR_SECONDS * _MICROSECONDS, tenants)

    def charge(self, tenant: Tenant, seconds: float) -> bool:
        """False if the key is now past its share."""
        self._quota.add(tenant, round(seconds * _MICROSECONDS))
        return self._quota.has_room(tenant, 0)

    def is_clear(self, tenant: Tenant) -> bool:
        return tenant not in self._quota.held

    def tick(self, seconds: float) -> None:
        held = list(self._quota.held.items())
        for tenant, amount in held:
            decay = math.ceil(GRAMMAR_DECAY * seconds * _MICROSECONDS / len(held))
            self._quota.add(tenant, -min(amount, decay))
