"""Counts the time for which each key's slow grammars have held up the engine's steps."""

import math

from gateway.quota import Quota
from gateway.scheduler.tenant import Tenant

LIMIT_SECONDS = 2
# What is counted falls by this much each second, so slow grammars get that part of the time.
DECAY = 0.25

_MICROSECONDS = 10**6


class GrammarTime:
    def __init__(self, tenants: int) -> None:
        self._quota = Quota(LIMIT_SECONDS * _MICROSECONDS, tenants)

    def charge(self, tenant: Tenant, seconds: float) -> bool:
        """False if the key is now past its share."""
        self._quota.add(tenant, round(seconds * _MICROSECONDS))
        return self._quota.has_room(tenant, 0)

    def is_clear(self, tenant: Tenant) -> bool:
        return tenant not in self._quota.held

    def tick(self, seconds: float) -> None:
        held = list(self._quota.held.items())
        for tenant, amount in held:
            decay = math.ceil(DECAY * seconds * _MICROSECONDS / len(held))
            self._quota.add(tenant, -min(amount, decay))
