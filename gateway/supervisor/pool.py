"""The replicas that one config gives one model."""

from collections import Counter

from msgspec.structs import replace

from gateway import log
from gateway.scheduler.replica import ReplicaState
from gateway.scheduler.residency import Shares, fit_together
from gateway.supervisor.hosts import ReplicaHost, is_ready
from gateway.supervisor.messages import PoolSpec
from gateway.supervisor.remote_node import RemoteNode
from gateway.supervisor.replica import ReplicaSupervisor
from gateway.workers.status import ReplicaStatus


class Pool:
    """After a reload, the old pool and the new share those replicas that have not changed."""

    def __init__(
        self, spec: PoolSpec, replicas: list[ReplicaSupervisor], all_nodes: list[RemoteNode]
    ) -> None:
        self.spec = spec
        self.name = spec.names[0]
        self.replicas = replicas
        self.failure: str | None = None  # while every replica has given up
        self.has_served = False
        self.why_restarted: str | None = None  # if it replaces replicas of the pool before it
        self.load_requests = 0  # of operators and reloads
        self._all_nodes = all_nodes
        self._failed: set[ReplicaSupervisor] = set()

    def is_named(self, model: str) -> bool:
        return model in (*self.spec.names, self.spec.worker.engine["model"])

    @property
    def nodes(self) -> list[RemoteNode]:
        return [
            node
            for node in self._all_nodes
            if node.is_connected and node.spec == self.spec.worker and self.is_named(node.model)
        ]

    @property
    def hosts(self) -> list[ReplicaHost]:
        return [*self.replicas, *self.nodes]

    @property
    def is_on_standby(self) -> bool:
        left = [replica for replica in self.replicas if not replica.failure]
        return self.has_served and bool(left) and all(replica.is_on_standby for replica in left)

    def shares(self, max_loaded: int | None) -> Shares:
        """What it takes of each GPU, and of `--max-loaded-models`."""
        listed = [replica.devices.gpus for replica in self.replicas]
        gpus = Counter(gpu for own in listed if own for gpu in own.split(","))
        shares = {f"GPU {gpu}": min(1, n * self.spec.memory_share) for gpu, n in gpus.items()}
        shares["models"] = 1 / max_loaded if max_loaded else 0
        return {name: part for name, part in shares.items() if part and not self.spec.is_pinned}

    def statuses(self) -> list[tuple[ReplicaHost, ReplicaStatus]]:
        """Local replicas have the first numbers."""
        numbered: list[tuple[ReplicaHost, ReplicaStatus]] = [
            (replica, replace(replica.statuses()[0], number=number))
            for number, replica in enumerate(self.replicas)
        ]
        numbered += [
            (node, replace(status, number=len(self.replicas) + status.number))
            for node in self.nodes
            for status in node.statuses()
        ]
        return sorted(numbered, key=lambda pair: pair[1].number)

    def follow(self, before: "Pool") -> None:
        """Take over what is known of the pool that this one replaces."""
        self.has_served, self._failed = before.has_served, before._failed
        self.failure = before.failure if self.replicas == before.replicas else None

    def review(self, has_siblings: bool) -> None:
        """Call when a replica has come, gone or changed."""
        failed = {replica for replica in self.replicas if replica.failure}
        newly_failed, self._failed = failed - self._failed, failed
        has_any_left = any(s.state is not ReplicaState.FAILED for _, s in self.statuses())
        self.has_served |= any(map(is_ready, self.hosts))
        if has_any_left:
            self.failure = None
        for replica in newly_failed:
            if has_any_left or has_siblings:
                log.error("Replica %s has given up: %s", replica.label, replica.failure)
            if not has_any_left:
                self.failure = replica.failure


Plan = dict[str, Pool]  # by the model's first name


def is_crowded(pools: list[Pool]) -> bool:
    """Its models, or the old and the new workers of one, must take turns."""
    has_limit = any(pool.spec.max_loaded for pool in pools)
    return has_limit or not fit_together(pool.shares(None) for pool in pools)
