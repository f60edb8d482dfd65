"""Loads and unloads models as `Residency` decides, for the work of all fronts together."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Collection

from gateway import log
from gateway.scheduler.residency import Demand, ModelView, Residency, Stage
from gateway.supervisor.fleet import Fleet
from gateway.supervisor.front import Front
from gateway.supervisor.hosts import is_ready
from gateway.supervisor.pool import Pool, is_crowded
from gateway.supervisor.replica import ReplicaSupervisor
from shared.errors import StartError

REVIEW_SECONDS = 0.1  # while a model waits for room


class OnDemand:
    """Pools from before and after a reload that have the same first replica are one model here."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._residency = Residency[ReplicaSupervisor]()
        self._loading_since: dict[ReplicaSupervisor, float] = {}
        self._next_review: asyncio.TimerHandle | None = None

    def review(self, fronts: Collection[Front], draining: Collection[Pool]) -> None:
        fleet, now = self._fleet, time.monotonic()
        groups = defaultdict[ReplicaSupervisor, list[Pool]](list)  # the newest last
        for pool in (*draining, *fleet.current.values(), *(fleet.next or {}).values()):
            if pool.replicas and not pool.spec.is_pinned:
                groups[pool.replicas[0]].append(pool)
        newest = list((fleet.next or fleet.current).values())
        take_turns = is_crowded(newest)
        views = {
            first: ModelView(
                stage,
                max(_demand(pool, fronts) for pool in pools),
                pools[-1].shares(newest[0].spec.max_loaded) if take_turns else {},
                pools[-1].spec.idle_timeout,
            )
            for first, pools in groups.items()
            if newest and (stage := _stage(_replicas(pools)))
        }
        for first, view in list(views.items()):
            if view.demand and view.shares and view.stage is Stage.UNLOADED and not first.has_files:
                fleet.download(first)
                del views[first]
        self._report_loads(views, groups, now)
        moves = self._residency.decide(views, now)
        for first, rival in moves.unloads.items():
            why = "after its --idle-timeout" if first in moves.idle else "to make room"
            why += f" for {groups[rival][-1].name}" if rival else ""
            log.info("Unloading %s, %s", groups[first][-1].name, why)
            for pool in groups[first]:
                pool.has_served = True  # so its requests wait, even if it was still starting
            for replica in _replicas(groups[first]):
                replica.unload()
        for first in moves.loads:
            log.info("Loading %s", groups[first][-1].name)
            self._loading_since[first] = now
            for replica in _replicas(groups[first]):
                fleet.start(replica)
        if self._next_review:
            self._next_review.cancel()
        if moves.loads or moves.unloads:
            fleet.machine.note_change()
        elif any(view.demand and view.stage is Stage.UNLOADED for view in views.values()):
            loop = asyncio.get_running_loop()
            self._next_review = loop.call_later(REVIEW_SECONDS, fleet.machine.note_change)

    def _report_loads(
        self,
        views: dict[ReplicaSupervisor, ModelView],
        groups: dict[ReplicaSupervisor, list[Pool]],
        now: float,
    ) -> None:
        for first, since in list(self._loading_since.items()):
            stage = views[first].stage if first in views else None
            if stage is Stage.LOADED:
                log.info("%s is ready, after %.1f s", groups[first][-1].name, now - since)
            if stage is not Stage.LOADING:
                del self._loading_since[first]

    async def set_loaded(self, name: str, is_loaded: bool) -> None:
        """For an operator. Raises `StartError`."""
        if (pool := self._fleet.current.get(name)) is None:
            raise StartError("a reload has removed the model")
        pool.has_served = True  # as in `review`
        leaving = [r for r in pool.replicas if r.failure] if is_loaded else pool.replicas
        if not is_loaded:
            log.info("Unloading %s, as that was asked for", name)
        if not (is_loaded and any(map(is_ready, pool.replicas))):
            await asyncio.gather(*(asyncio.shield(replica.unload()) for replica in leaving))
        if is_loaded:
            await self._fleet.load(pool)


def _replicas(pools: list[Pool]) -> list[ReplicaSupervisor]:
    return list(dict.fromkeys(replica for pool in pools for replica in pool.replicas))


def _demand(pool: Pool, fronts: Collection[Front]) -> Demand:
    asked = Demand.INTERACTIVE if pool.load_requests else Demand.NONE
    return max([asked, *(front.demand_for(pool) for front in fronts)])


def _stage(replicas: list[ReplicaSupervisor]) -> Stage | None:
    """None if it has failed, or a reload is starting or stopping it."""
    if any(replica.is_unloading for replica in replicas):
        return Stage.UNLOADING
    if running := [r for r in replicas if r.is_running and not r.failure]:
        return Stage.LOADED if any(replica.has_loaded for replica in running) else Stage.LOADING
    is_unloaded = all(replica.is_on_standby and not replica.failure for replica in replicas)
    return Stage.UNLOADED if is_unloaded else None
