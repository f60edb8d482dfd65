"""One tenant's standing in one class of one model's queue."""

from dataclasses import dataclass

from gateway.queue.tenant import Tenant


@dataclass(slots=True, eq=False)
class Share:
    tenant: Tenant
    is_bulk: bool
    served: float = 0  # tokens over the tenant's weight; the share with the least goes next
    jobs: int = 0
    running: int = 0  # of those, on a worker
    unread_tokens: int = 0

    def charge(self, tokens: int) -> None:
        self.served += tokens / self.tenant.weight
