"""What passes from a front to the next, through the supervisor: counters, limits and RL's state."""

from collections.abc import Iterator
from typing import Any

import msgspec

from gateway.api.core.context import AppState
from gateway.batches.manager import HOLDS_BATCHES
from gateway.models.weight_sync import TRAINED_JOBS, TrainingState
from gateway.requests.abortable import ABORT, trace_name
from gateway.scheduler.tenant import TENANT_COUNTERS
from gateway.supervisor.messages import FrontStatus, Predecessors
from gateway.telemetry.metrics import Histogram

# A counter's name, and the mapping or list that holds it, with its key there.
_Counter = tuple[str, Any, Any]


class _State(msgspec.Struct):
    """An earlier version may have written it, so it may gain only fields with defaults."""

    allowances: dict[str, dict[str, float]] = {}  # by key, what is left of each minute's
    training: dict[str, TrainingState] = {}  # by model


class Handover:
    def __init__(self, app: AppState) -> None:
        self._app = app
        self._tenants = [key.tenant for key in app.keyring.keys]
        self._inherited: dict[str, float] = {}
        app.supervisor.on_notice[ABORT] = self._abort

    def status(self, is_active: bool) -> FrontStatus:
        counters = {
            name: own
            for name, holder, key in self._counters()
            if (own := holder[key] - self._inherited.get(name, 0))
        }
        allowances = {
            tenant.name: {unit: bucket.level for unit, bucket in buckets.items()}
            for tenant in self._tenants
            if (buckets := tenant.buckets())
        }
        training = {
            served.config.engine.model: served.weight_sync.save()
            for served in self._app.models
            if served.weight_sync
        }
        state = msgspec.msgpack.encode(_State(allowances, training))
        return FrontStatus(is_active, counters, {} if is_active else self._gauges(), state)

    def inherit(self, predecessors: Predecessors) -> None:
        """Their requests go on counting, toward metrics and toward each key's limits."""
        self._app.supervisor.predecessors = predecessors
        for tenant in self._tenants:
            tenant.open_elsewhere = predecessors.gauges.get(f"open\0{tenant.name}", 0)
        for name, holder, key in self._counters():
            if (total := predecessors.counters.get(name)) is not None:
                holder[key] += total - self._inherited.get(name, 0)
                self._inherited[name] = total

    def restore(self, saved: bytes) -> None:
        state = msgspec.msgpack.decode(saved, type=_State) if saved else _State()
        for tenant in self._tenants:
            for unit, bucket in tenant.buckets().items():
                left = state.allowances.get(tenant.name, {}).get(unit, bucket.per_minute)
                bucket.level = min(left, bucket.per_minute)
        for served in self._app.models:
            if served.weight_sync and (training := state.training.get(served.config.engine.model)):
                served.weight_sync.restore(training)

    def _gauges(self) -> dict[str, int]:
        gauges = {HOLDS_BATCHES: int(self._app.batches.may_hold_store)}
        gauges[TRAINED_JOBS] = sum(s.dispatcher.has_jobs for s in self._app.models if s.weight_sync)
        for tenant in self._tenants:
            gauges[f"open\0{tenant.name}"] = tenant.open_requests
            gauges |= {trace_name(tenant, t): len(a) for t, a in tenant.aborts_by_trace.items()}
        return {name: count for name, count in gauges.items() if count}

    def _abort(self, name: str) -> None:
        for tenant in self._tenants:
            for trace_id, aborts in tenant.aborts_by_trace.items():
                for stop in list(aborts) if trace_name(tenant, trace_id) == name else ():
                    stop()

    def _counters(self) -> Iterator[_Counter]:
        for tenant in self._tenants:
            for name in TENANT_COUNTERS:
                yield f"key\0{tenant.name}\0{name}", vars(tenant), name
        for served in self._app.models:
            yield from _numbers_in(f"model\0{served.name}", vars(served.dispatcher.metrics))
            yield from _numbers_in(f"refusals\0{served.name}", served.dispatcher.admission.refusals)


def _numbers_in(prefix: str, holder: Any) -> Iterator[_Counter]:
    for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        if isinstance(value, int | float):
            yield f"{prefix}\0{key}", holder, key
        elif isinstance(value, Histogram):
            yield f"{prefix}\0{key}\0sum", vars(value), "sum"
            yield from _numbers_in(f"{prefix}\0{key}", value.counts)
        else:
            yield from _numbers_in(f"{prefix}\0{key}", value)
