"""Brings the workers from one plan to the next, round the moment at which the fronts switch.

A front uses only workers with its own settings and code, so no answer is continued with others.
"""

import asyncio
from collections.abc import Callable, Collection, Coroutine
from typing import NamedTuple

from gateway.supervisor.devices import Devices
from gateway.supervisor.fleet import Fleet
from gateway.supervisor.hosts import ReplicaHost, is_ready
from gateway.supervisor.pool import Plan, Pool
from gateway.supervisor.remote_node import RemoteNode
from gateway.supervisor.replica import ReplicaSupervisor
from shared.errors import StartError

POLL_SECONDS = 0.02
RECONNECT_SECONDS = 10


class _Change(NamedTuple):
    pool: Pool
    host: ReplicaSupervisor | RemoteNode  # a replica to start, or a node to give new settings


class Rollout:
    def __init__(self, fleet: Fleet, plan: Plan, draining: Callable[[], Collection[Pool]]) -> None:
        self._fleet = fleet
        self._old, self._new = fleet.current, plan
        self._draining = draining
        self._left: list[_Change] = []
        old = {replica for pool in self._old.values() for replica in pool.replicas}
        # Those that must take turns. Each is loaded once, in its turn, to show that it can be.
        self._trials = [p for p in plan.values() if p.is_on_standby and old.isdisjoint(p.replicas)]
        for pool in plan.values():
            stopped = [r for r in pool.replicas if not (r.is_running or r.is_on_standby)]
            self._left += [_Change(pool, replica) for replica in stopped]
            self._left += [
                _Change(pool, node)
                for node in fleet.nodes
                if node.spec != pool.spec.worker
                and pool.is_named(node.model)
                and not any(node in other.nodes for other in plan.values())
            ]
        self.reasons = {  # by model, for those that get new workers
            pool.name: pool.why_restarted or "its settings changed"
            for pool in (*(change.pool for change in self._left), *self._trials)
        }
        self.started = {change.host for change in self._left}
        self.started.update(replica for pool in self._trials for replica in pool.replicas)
        self.has_lost_a_model = False

    async def before_switch(self, front: asyncio.Task[str]) -> None:
        """Each changed model proves itself on one new worker, if there is room for one.

        Raises `StartError` if that fails, or if the new `front` ends, which must accept the worker.
        """
        for pool in self._new.values():
            first = next((change for change in self._left if change.pool is pool), None)
            if pool in self._trials:
                await _unless_ended(front, self._fleet.load(pool))
            elif first and self._can_spare(self._in_the_way_of(first)):
                await _unless_ended(front, self._make(first))

    async def undo(self) -> None:
        """For a reload that has failed before the switch."""
        incoming = [host for host in self.started if isinstance(host, ReplicaSupervisor)]
        await asyncio.gather(*map(self._fleet.stop, incoming))
        for pool in self._old.values():
            for replica in pool.replicas:
                if not replica.is_on_standby:
                    self._fleet.start(replica)

    async def until_old_are_gone(self) -> None:
        """They first finish the answers that they have begun."""
        new = {replica for pool in self._new.values() for replica in pool.replicas}
        old = {replica for pool in self._old.values() for replica in pool.replicas} - new
        while not old.isdisjoint(self._fleet.replicas):  # noqa: ASYNC110
            await asyncio.sleep(POLL_SECONDS)

    def untouched(self, pool: Pool) -> list[ReplicaHost]:
        """Those that have the workers that they had before."""
        rejoined = {host.instance for host in self.started if isinstance(host, RemoteNode)}
        replicas = [replica for replica in pool.replicas if replica not in self.started]
        return [*replicas, *(node for node in pool.nodes if node.instance not in rejoined)]

    async def after_switch(self) -> list[str]:
        """Gives the reasons of those that failed."""
        troubles = []
        while self._left and not self.has_lost_a_model:
            free = (c for c in self._left if self._can_spare(self._in_the_way_of(c)))
            if (change := next(free, None)) is None:
                await asyncio.sleep(POLL_SECONDS)
                continue
            try:
                await self._make(change)
            except StartError as error:
                troubles.append(str(error))
                self.has_lost_a_model = not any(map(is_ready, change.pool.hosts))
        return troubles

    async def _make(self, change: _Change) -> None:
        self._left.remove(change)
        await asyncio.gather(*map(self._fleet.stop, self._in_the_way_of(change)))
        if isinstance(host := change.host, RemoteNode):
            failure = await self._rejoined(host, change.pool)
        else:
            self._fleet.start(host)
            while not (host.has_loaded or host.failure):  # noqa: ASYNC110
                await asyncio.sleep(POLL_SECONDS)
            failure = host.failure
        if failure:
            raise StartError(f"{host.name} did not start: {failure}")

    async def _rejoined(self, old: RemoteNode, pool: Pool) -> str | None:
        """Gives why its engines failed. One that stays away is passed over."""
        away = 0.0
        while away < RECONNECT_SECONDS and old.instance not in self._fleet.failed_nodes:
            nodes = [node for node in pool.nodes if node.instance == old.instance]
            if any(map(is_ready, nodes)):
                break
            away = 0 if nodes else away + POLL_SECONDS
            await asyncio.sleep(POLL_SECONDS)
        return self._fleet.failed_nodes.get(old.instance)

    def _in_the_way_of(self, change: _Change) -> list[ReplicaHost]:
        if isinstance(new := change.host, RemoteNode):
            return [new]
        planned = [replica for pool in self._new.values() for replica in pool.replicas]
        successors = {
            old: successor
            for name in self._old.keys() & self._new.keys()
            for old, successor in zip(
                self._old[name].replicas, self._new[name].replicas, strict=False
            )
            if successor in self.started
        }
        in_the_way: list[ReplicaHost] = []
        for old in self._fleet.replicas:
            if old in planned or all(worker.leaves_room for worker in old.workers.values()):
                continue
            successor = successors.get(old)
            leaves_it_to_another = successor and successor.devices.gpus == old.devices.gpus
            if successor is new or (
                _overlap(old.devices, new.devices) and not leaves_it_to_another
            ):
                in_the_way.append(old)
        return in_the_way

    def _can_spare(self, hosts: list[ReplicaHost]) -> bool:
        """Whether every front that has jobs for them could run those elsewhere."""
        for pool in (*self._fleet.current.values(), *self._draining()):
            others = [host for host in pool.hosts if host not in hosts]
            if len(others) < len(pool.hosts) and not any(map(is_ready, others)):
                return False
        return True


async def _unless_ended(front: asyncio.Task[str], work: Coroutine[None, None, None]) -> None:
    task = asyncio.create_task(work)
    try:
        await asyncio.wait([task, front], return_when=asyncio.FIRST_COMPLETED)
    finally:
        task.cancel()
    if not task.done():
        raise StartError(front.result())
    task.result()


def _overlap(one: Devices, other: Devices) -> bool:
    """A replica that was given no GPUs may use any."""
    if one.gpus and other.gpus:
        return not set(one.gpus.split(",")).isdisjoint(other.gpus.split(","))
    return True
