"""Every replica and node of a server, whichever config it was started for."""

import asyncio
import os
from collections.abc import Collection

from gateway import log
from gateway.scheduler.residency import Shares, fit_together
from gateway.supervisor.devices import assign_devices
from gateway.supervisor.hosts import ReplicaHost, is_ready
from gateway.supervisor.machine import Machine
from gateway.supervisor.messages import PoolSpec
from gateway.supervisor.pool import Plan, Pool, is_crowded
from gateway.supervisor.remote_node import RemoteNode
from gateway.supervisor.replica import ReplicaSupervisor
from gateway.supervisor.sources import Sources, stamp_sources
from gateway.workers.hub import Send
from gateway.workers.messages import Register, Welcome
from shared.errors import StartError

MAX_REPLICAS = 512
POLL_SECONDS = 0.02
WORKER_IDS_PER_NODE = 100_000


class Fleet:
    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.replicas: list[ReplicaSupervisor] = []  # until their last process has gone
        self.nodes: list[RemoteNode] = []
        self.current: Plan = {}
        self.next: Plan | None = None  # while a reload prepares it
        self.failed_nodes: dict[str, str] = {}  # the reasons by instance, since the last plan
        self._stopping: dict[ReplicaHost, asyncio.Task[None]] = {}

    async def plan(self, specs: list[PoolSpec]) -> Plan:
        """It keeps each running replica that a new one would equal. It starts nothing."""
        wants = [(spec.replicas, spec.gpus) for spec in specs]
        assigned = await asyncio.to_thread(assign_devices, wants, os.environ)
        stamps = [await asyncio.to_thread(stamp_sources, spec.worker.engine) for spec in specs]
        serving = [replica for pool in self.current.values() for replica in pool.replicas]
        known = dict.fromkeys((*serving, *self.replicas))
        unclaimed = [replica for replica in known if replica.is_running or replica.is_on_standby]
        plan, self.failed_nodes = {}, {}
        for spec, all_devices in zip(specs, assigned, strict=True):
            plan[spec.names[0]] = pool = Pool(spec, [], self.nodes)
            pool.has_served = bool(self.current)  # a reload returns only when a new model serves
            for number, devices in enumerate(all_devices):
                label = f"{number} of {pool.name!r}" if len(specs) > 1 else str(number)
                pool.replicas.append(ReplicaSupervisor(label, spec.worker, devices, self.machine))
        take_turns = is_crowded(list(plan.values()))
        for pool, stamp in zip(plan.values(), stamps, strict=True):
            for replica in pool.replicas:
                replica.is_on_standby = take_turns and not pool.spec.is_pinned
            self._keep_replicas(pool, stamp, unclaimed)
        return plan

    def _keep_replicas(
        self, pool: Pool, stamp: Sources, unclaimed: list[ReplicaSupervisor]
    ) -> None:
        before, chosen = self.current.get(pool.name), list[ReplicaSupervisor]()
        for number, new in enumerate(pool.replicas):
            equal = (r for r in unclaimed if r not in chosen and not _difference(r, new, stamp))
            chosen.append(next(equal, new))
            if before and number < len(before.replicas):
                old = before.replicas[number]
                new.restarts, new.deaths = old.restarts + 1, old.deaths
                if chosen[-1] is new:
                    pool.why_restarted = _difference(old, new, stamp)
        # A model that comes and goes does so with all of its replicas, so it keeps all or none.
        comes_and_goes = any(replica.is_on_standby for replica in (*pool.replicas, *chosen))
        is_whole = any(chosen == other.replicas for other in self.current.values())
        if not comes_and_goes or (is_whole and not pool.spec.is_pinned):
            pool.replicas = chosen
            unclaimed[:] = [replica for replica in unclaimed if replica not in chosen]
        if before:
            pool.follow(before)
            pool.has_served |= any(replica.is_on_standby for replica in pool.replicas)

    def incoming(self) -> dict[str, str]:
        """The progress of each model that a reload is adding."""
        return {
            name: next((s.progress for _, s in pool.statuses() if s.progress), "waiting")
            for name, pool in (self.next or {}).items()
            if name not in self.current
        }

    def start_what_fits(self) -> None:
        """At the server's start, in the order of its config."""
        shares: list[Shares] = []
        for pool in self.current.values():
            if not fit_together([*shares, own := pool.shares(pool.spec.max_loaded)]):
                log.info("%s does not fit beside the others, so it loads on demand", pool.name)
                continue
            shares.append(own)
            for replica in pool.replicas:
                replica.is_on_standby = False
                self.start(replica)

    async def load(self, pool: Pool) -> None:
        """As if it had an interactive request. Raises `StartError`."""
        pool.load_requests += 1
        self.machine.note_change()
        try:
            while not any(map(is_ready, pool.hosts)):
                if all(failures := [replica.failure for replica in pool.replicas]):
                    raise StartError(f"{pool.name} did not load: {failures[0]}")
                if pool not in (*self.current.values(), *(self.next or {}).values()):
                    raise StartError(f"a reload came before {pool.name} had loaded")
                await asyncio.sleep(POLL_SECONDS)
        finally:
            pool.load_requests -= 1

    def start(self, replica: ReplicaSupervisor) -> None:
        replica.start()
        self._track(replica)

    def download(self, replica: ReplicaSupervisor) -> None:
        replica.download()
        self._track(replica)

    def _track(self, replica: ReplicaSupervisor) -> None:
        if replica not in self.replicas:
            self.replicas.append(replica)

    def stop(self, host: ReplicaHost) -> asyncio.Task[None]:
        if host not in self._stopping:
            self._stopping[host] = task = asyncio.create_task(host.stop())
            task.add_done_callback(lambda _: self._on_stopped(host))
        return self._stopping[host]

    def stop_unused(self, draining: Collection[Pool]) -> None:
        """`draining` are the pools that fronts from before a reload still need."""
        self.failed_nodes |= {node.instance: node.failure for node in self.nodes if node.failure}
        self.nodes[:] = [node for node in self.nodes if node.is_connected]
        pools = [*self.current.values(), *(self.next or {}).values(), *draining]
        used = {host for pool in pools for host in pool.hosts}
        hosts: list[ReplicaHost] = [*self.replicas, *self.nodes]
        for host in hosts:
            if host not in used:
                self.stop(host)

    async def close(self) -> None:
        self.current, self.next = {}, None
        await asyncio.gather(self.machine.close(), *map(self.stop, self.replicas))

    def admit(self, register: Register, send: Send) -> RemoteNode:
        """Raises `StartError` with the reason for a refusal."""
        pools = (self.next or self.current).values()
        named = [pool for pool in pools if register.model in pool.spec.names]
        named = named or [pool for pool in pools if pool.is_named(register.model)]
        if len(named) != 1:
            names = ", ".join(repr(pool.name) for pool in pools)
            raise StartError(
                f"the worker has the model {register.model[:200]!r}, and the front serves {names}; "
                "if it is one of these, give the worker that --served-model-name"
            )
        [pool] = named
        # Numbers are used again, as they label metrics.
        taken = {number for node in pool.nodes for number in node.numbers}
        free = [n for n in range(MAX_REPLICAS - len(pool.replicas)) if n not in taken]
        if not 0 < register.replicas <= len(free):
            raise StartError(f"a model may have up to {MAX_REPLICAS} replicas")
        spec, on_change = pool.spec.worker, self.machine.note_change
        self.nodes.append(
            node := RemoteNode(register, spec, free[: register.replicas], send, on_change)
        )
        log.info("Welcoming %s", node.name)
        send(Welcome(spec, (next(self.machine.worker_ids) + 1) * WORKER_IDS_PER_NODE))
        on_change()
        return node

    def _on_stopped(self, host: ReplicaHost) -> None:
        del self._stopping[host]
        if isinstance(host, ReplicaSupervisor):
            self.replicas = [r for r in self.replicas if r is not host or r.is_running]


def _difference(running: ReplicaSupervisor, wanted: ReplicaSupervisor, now: Sources) -> str | None:
    """The number of CPU threads is left out: it changes with every other model's replicas."""
    started_with = [worker.sources for worker in running.workers.values() if worker.sources]
    differences = {
        "settings": running.spec != wanted.spec,
        "GPUs": running.devices.gpus != wanted.devices.gpus,
        "model files": any(then.model_files != now.model_files for then in started_with),
        "code or packages": any(then.code != now.code for then in started_with),
    }
    return next((f"its {name} changed" for name, differs in differences.items() if differs), None)
