"""A tenant is the holder of one API key: what it may use, and what it has used."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime

from gateway.scheduler.budgets import Budgets
from gateway.telemetry.timeline import Observer
from gateway.telemetry.usage import RequestUsage
from shared.errors import ErrorCode, Failure, RequestError

TENANT_COUNTERS = ("requests", "refusals", "prompt_tokens", "generated_tokens")
ROW_COUNTERS = ("completed_rows", "failed_rows")  # of batches
REVOKED = Failure(ErrorCode.INVALID_API_KEY, "This API key has been revoked.")


class Bucket:
    """Holds a minute's allowance, and fills evenly. An answer can run it into debt."""

    def __init__(self, per_minute: int) -> None:
        self.per_minute = per_minute
        self.level: float = per_minute
        self._used = 0
        self._settled_at = -math.inf

    def settle(self, used: int, now: float) -> None:
        """`used` counts from the start, so that a token costs no more than an addition."""
        refill = (now - self._settled_at) * self.per_minute / 60
        self.level = min(self.per_minute, self.level - (used - self._used) + refill)
        self._used, self._settled_at = used, now

    def seconds_until(self, level: float) -> float:
        return max(0, level - self.level) * 60 / self.per_minute


class Tenant:
    def __init__(
        self, name: str, owner: str = "", clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.name = name
        self.owner = owner or name  # a later key with the same name has another
        self.weight: float = 1
        self.budgets: Budgets | None = None
        self.expires_at: int | None = None
        self.is_revoked = False
        self.open_requests = self.requests = self.refusals = 0
        self.prompt_tokens = self.generated_tokens = 0
        self.completed_rows = self.failed_rows = 0
        self.open_elsewhere = 0  # requests, in fronts from before a reload
        self.has_news = False  # for the supervisor. Of thousands of keys, most have none
        self.cancels: set[Callable[[Failure], None]] = set()  # one for each open generation
        # By trace id, a way to stop each open request that has it.
        self.aborts_by_trace: dict[str, set[Callable[[], None]]] = {}
        self._buckets: dict[str, Bucket] = {}
        self._max_concurrent_requests: int | None = None
        self._clock = clock

    def set_limits(
        self,
        weight: float = 1,
        max_concurrent_requests: int | None = None,
        requests_per_minute: int | None = None,
        tokens_per_minute: int | None = None,
    ) -> None:
        """What has been used of a minute's allowance stays used, up to all of a lower one."""
        self.weight, self._max_concurrent_requests = weight, max_concurrent_requests
        before = self.buckets()
        limits = {"requests": requests_per_minute, "tokens": tokens_per_minute}
        self._buckets = {unit: Bucket(limit) for unit, limit in limits.items() if limit}
        for unit, bucket in self.buckets().items():
            if old := before.get(unit):
                bucket.level = max(
                    min(0, old.level), old.level + bucket.per_minute - old.per_minute
                )

    def revoke(self) -> None:
        self.is_revoked = True
        for cancel in list(self.cancels):
            cancel(REVOKED)

    def expiry(self) -> Failure | None:
        if self.expires_at is None or time.time() < self.expires_at:
            return None
        moment = datetime.fromtimestamp(self.expires_at, UTC)
        message = f"This API key expired at {moment:%Y-%m-%dT%H:%M:%SZ}."
        return Failure(ErrorCode.INVALID_API_KEY, message)

    def obstacle(self) -> Failure | None:
        """Why it may start nothing, however little else it has running."""
        if self.is_revoked:
            return REVOKED
        return self.expiry() or (self.budgets.refusal() if self.budgets else None)

    def buckets(self) -> dict[str, Bucket]:
        """As they stand now, by what each counts."""
        for unit, bucket in self._buckets.items():
            tokens = self.prompt_tokens + self.generated_tokens
            bucket.settle(tokens if unit == "tokens" else self.requests, self._clock())
        return self._buckets

    def require_allowance(self) -> None:
        if failure := self.obstacle():
            self.note_refusal()
            raise RequestError.of(failure)
        self.require_fewer_requests(self.open_requests + self.open_elsewhere)
        for unit, bucket in self.buckets().items():
            if seconds := bucket.seconds_until(1):
                raise self._refusal(f"{bucket.per_minute} {unit} a minute", math.ceil(seconds))

    def require_fewer_requests(self, count: int) -> None:
        if (limit := self._max_concurrent_requests) and count >= limit:
            raise self._refusal(f"{limit} requests at a time", retry_after=1)

    def has_half_to_spare(self, promised_tokens: float) -> bool:
        """Batches go on only then, or they would leave the key's live requests nothing."""
        count = self.open_requests + self.open_elsewhere
        if (limit := self._max_concurrent_requests) and 2 * count >= limit:
            return False
        return all(
            bucket.level - (promised_tokens if unit == "tokens" else 0)
            >= max(1, bucket.per_minute / 2)
            for unit, bucket in self.buckets().items()
        )

    def open_request(self, is_new: bool = True) -> None:
        self.open_requests += 1
        self.requests += is_new
        self.has_news = True

    def close_request(self) -> None:
        self.open_requests -= 1

    def note_rows(self, completed: int, failed: int) -> None:
        self.completed_rows += completed
        self.failed_rows += failed
        self.has_news = True

    def note_refusal(self) -> None:
        self.refusals += 1
        self.has_news = True

    def _refusal(self, limit: str, retry_after: int) -> RequestError:
        self.note_refusal()
        message = f"This API key has reached its limit of {limit}. Try again in {retry_after} s."
        return RequestError.of(Failure(ErrorCode.RATE_LIMIT_EXCEEDED, message, None, retry_after))


@dataclass(frozen=True, slots=True)
class QueueContext:
    """On whose behalf a request waits, and how urgently."""

    tenant: Tenant
    is_bulk: bool = False
    client_priority: int = 0  # lower goes first, among the tenant's own requests of a class
    queue_timeout: float | None = None
    request_id: str = ""
    observer: Observer | None = None
    created_at: int = 0  # as its answer gives it
    usage: RequestUsage | None = None
    session_hash: int | None = None  # of the id that its client gives its conversation
    is_batch_row: bool = False


@dataclass(slots=True, eq=False)
class TenantUsage:
    """What one tenant has in one class of one model's queue."""

    tenant: Tenant
    is_bulk: bool
    served: float = 0  # tokens over the tenant's weight; the one with the least goes next
    jobs: int = 0
    running: int = 0  # of those, on a worker
    uncomputed_tokens: int = 0
    # What its conversations have done lately. Until that is known, it is taken for an agent.
    continued_share: float = 1  # of first turns, that another soon followed
    pause_seconds: float = 0.5  # between those

    def charge(self, tokens: int) -> None:
        self.served += tokens / self.tenant.weight
