"""What passes from a front to the next, through the supervisor: counters, limits and RL's state."""

from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from gateway.api.core.context import AppState
from gateway.batches.manager import HOLDS_BATCHES
from gateway.models.training.weight_sync import TRAINED_JOBS, TrainingState
from gateway.requests.abortable import ABORT, trace_name
from gateway.scheduler.tenant import ROW_COUNTERS, TENANT_COUNTERS, Tenant
from gateway.supervisor.messages import FrontStatus, Predecessors
from gateway.telemetry.metrics import Histogram

# A counter's name, and the mapping or list that holds it, with its key there.
_Counter = tuple[str, Any, Any]


class _State(msgspec.Struct):
    """An earlier version may have written it, so it may gain only fields with defaults."""

    allowances: dict[str, dict[str, float]] = {}  # by owner, what is left of each minute's
    training: dict[str, TrainingState] = {}  # by model


class Handover:
    """It deals only with the keys that are in use, since a server may have thousands."""

    def __init__(self, app: AppState) -> None:
        self._app = app
        self._known: dict[str, float] = {}  # each counter, as far as the supervisor has it
        self._open_elsewhere: list[Tenant] = []
        self._revoked: list[Tenant] = []
        app.supervisor.on_notice[ABORT] = self._abort
        app.keyring.on_revoked.append(self._revoked.append)

    def status(self, is_active: bool) -> FrontStatus:
        tenants, increments, allowances = self._in_use(), {}, {}
        for name, holder, key in self._counters(tenants):
            if more := holder[key] - self._known.get(name, 0):
                increments[name], self._known[name] = more, holder[key]
        for name, _, _ in _of_tenants(self._revoked):  # the supervisor forgets what comes to zero
            if (total := self._known.pop(name, 0)) and is_active:
                increments[name] = -total
        self._revoked.clear()
        for tenant in tenants:
            buckets = tenant.buckets().items()
            if used := {unit: b.level for unit, b in buckets if b.level < b.per_minute}:
                allowances[tenant.owner] = used
            tenant.has_news = bool(used or tenant.open_requests)
        training = {
            served.config.engine.model: served.weight_sync.save()
            for served in self._app.models
            if served.weight_sync
        }
        state = msgspec.msgpack.encode(_State(allowances, training))
        return FrontStatus(is_active, increments, {} if is_active else self._gauges(), state)

    def note_predecessors(self, predecessors: Predecessors) -> None:
        """Their requests go on counting toward each key's limit."""
        self._app.supervisor.predecessors = predecessors
        for tenant in self._open_elsewhere:
            tenant.open_elsewhere = 0
        self._open_elsewhere = self._tenants_in(predecessors.gauges, "open")
        for tenant in self._open_elsewhere:
            tenant.open_elsewhere = predecessors.gauges[f"open\0{tenant.owner}"]

    def inherit(self, increments: dict[str, float]) -> None:
        """What they count goes toward metrics, and toward each key's rate limits."""
        tenants = self._tenants_in(increments, "key")
        for name, holder, key in self._counters(tenants):
            if more := increments.get(name):
                holder[key] += more
                self._known[name] = self._known.get(name, 0) + more
        for tenant in tenants:
            tenant.has_news = True

    def restore(self, counters: dict[str, float], saved: bytes) -> None:
        state = msgspec.msgpack.decode(saved, type=_State) if saved else _State()
        self.note_predecessors(self._app.supervisor.predecessors)  # keys may have come since
        self.inherit(counters)
        for tenant in self._in_use():
            allowances, tenant.has_news = state.allowances.get(tenant.owner, {}), False
            for unit, bucket in tenant.buckets().items():
                bucket.level = min(allowances.get(unit, bucket.per_minute), bucket.per_minute)
                tenant.has_news |= unit in allowances
        for served in self._app.models:
            if sync := served.weight_sync:
                sync.restore(state.training.get(served.config.engine.model) or TrainingState())

    def _in_use(self) -> list[Tenant]:
        return [key.tenant for key in self._app.keyring.keys if key.tenant.has_news]

    def _tenants_in(self, names: Iterable[str], kind: str) -> list[Tenant]:
        parts = [name.split("\0") for name in names]
        keys = map(self._app.keyring.of_owner, {part[1] for part in parts if part[0] == kind})
        return [key.tenant for key in keys if key]

    def _gauges(self) -> dict[str, int]:
        gauges = {HOLDS_BATCHES: int(self._app.batches.may_hold_store)}
        gauges[TRAINED_JOBS] = sum(s.dispatcher.has_jobs for s in self._app.models if s.weight_sync)
        for tenant in self._in_use():
            gauges[f"open\0{tenant.owner}"] = tenant.open_requests
            gauges |= {trace_name(tenant, t): len(a) for t, a in tenant.aborts_by_trace.items()}
        return {name: count for name, count in gauges.items() if count}

    def _abort(self, name: str) -> None:
        for tenant in self._tenants_in([name], "trace"):
            for trace_id, aborts in tenant.aborts_by_trace.items():
                for stop in list(aborts) if trace_name(tenant, trace_id) == name else ():
                    stop()

    def _counters(self, tenants: list[Tenant]) -> Iterator[_Counter]:
        yield from _of_tenants(tenants)
        for served in self._app.models:
            yield from _numbers_in(f"model\0{served.name}", vars(served.dispatcher.metrics))
            yield from _numbers_in(f"refusals\0{served.name}", served.dispatcher.admission.refusals)


def _of_tenants(tenants: list[Tenant]) -> Iterator[_Counter]:
    for tenant in tenants:
        for name in (*TENANT_COUNTERS, *ROW_COUNTERS):
            yield f"key\0{tenant.owner}\0{name}", vars(tenant), name


def _numbers_in(prefix: str, holder: Any) -> Iterator[_Counter]:
    for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        if isinstance(value, int | float):
            yield f"{prefix}\0{key}", holder, key
        elif isinstance(value, Histogram):
            yield f"{prefix}\0{key}\0sum", vars(value), "sum"
            yield from _numbers_in(f"{prefix}\0{key}", value.counts)
        else:
            yield from _numbers_in(f"{prefix}\0{key}", value)
