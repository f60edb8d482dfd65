"""GET /status: the queues, the replicas, the batches and the use of each key, as they stand."""

import os
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from gateway.api.core.body import json_response
from gateway.api.core.context import RequestContext
from gateway.api.core.route import Access, route
from gateway.api.ops.slices import in_slices
from gateway.models.served_model import ServedModel
from gateway.scheduler.tenant import TENANT_COUNTERS, Tenant
from gateway.storage.schema import Batch
from gateway.telemetry.metrics import Histogram
from gateway.workers.replica_set import ReplicaHandle

CLASSES = ("interactive", "bulk")


@route("GET", "/status", Access.KEY)
async def status(context: RequestContext, request: Request) -> Response:
    """Show queues, replicas, batches and keys."""
    key, batches = context.key, context.app.batches.unfinished
    shows_pids = request.scope["is_admin"](request.scope)
    draining = len(context.app.supervisor.predecessors.draining)
    incoming = context.app.supervisor.incoming if shows_pids else {}
    names: dict[ServedModel, list[str]] = {}
    for name, served in context.models.items():
        names.setdefault(served, []).append(name)
    keys: list[dict[str, Any]] = []
    async for tenants in in_slices(context.visible_tenants):
        keys += map(_key, tenants)
    return json_response(
        {
            **({"front": {"pid": os.getpid(), "draining": draining}} if shows_pids else {}),
            "models": [_model(served, own, shows_pids) for served, own in names.items()],
            "incoming": [{"name": n, "progress": text} for n, text in incoming.items()],
            "keys": keys,
            "batches": [_batch(b) for b in batches if key.is_admin or b.owner == key.owner],
        }
    )


def _model(served: ServedModel, names: list[str], shows_pids: bool) -> dict[str, Any]:
    admission = served.dispatcher.admission
    classes = {
        name: {
            "waiting": waiting,
            "started": depth.jobs - waiting,
            "queued_tokens": depth.uncomputed_tokens,
        }
        for name, depth, waiting in zip(CLASSES, admission.depths, admission.waiting(), strict=True)
    }
    replicas = [_replica(handle, shows_pids) for handle in served.replicas.handles]
    metrics, engine = served.dispatcher.metrics, served.dispatcher.capabilities
    return {
        "name": served.name,
        "names": names,
        "status": served.status,
        "tasks": sorted(engine.tasks) if engine else None,
        "takes_images": bool(engine and "images" in engine.options),
        "replicas": replicas,
        **classes,
        "requests": metrics.requests,
        "prefix_cache": {"queries": metrics.looked_up_tokens, "hits": metrics.cached_tokens},
        "prompt_tokens": metrics.prompt_tokens,
        "generated_tokens": sum(metrics.generated_tokens),
        "time_to_first_token": _totals(metrics.first_token),
        "inter_token_latency": _totals(metrics.gaps),
        **_training(served),
    }


def _training(served: ServedModel) -> dict[str, Any]:
    if not (sync := served.weight_sync):
        return {}
    return {"weight_version": served.dispatcher.updates.label, "is_paused": sync.is_paused}


def _totals(histogram: Histogram) -> dict[str, float]:
    return {"count": sum(histogram.counts), "seconds": histogram.sum}


def _batch(batch: Batch) -> dict[str, Any]:
    return {"id": batch.id, "status": batch.status, "request_counts": batch.request_counts}


def _replica(handle: ReplicaHandle, shows_pid: bool) -> dict[str, Any]:
    replica, own = handle.replica, handle.status
    return {
        **({"host": own.host} if own.host else {"pid": own.pid} if shows_pid else {}),
        "state": handle.state,
        **({"progress": own.progress} if own.progress else {}),
        "restarts": own.restarts,
        "slots": replica.slots if replica else 0,
        "running": replica.load.running if replica else 0,
        "kv_cache_usage": replica.load.kv_usage if replica else 0,
    }


def _key(tenant: Tenant) -> dict[str, Any]:
    counts = {name: getattr(tenant, name) for name in TENANT_COUNTERS}
    open_requests = tenant.open_requests + tenant.open_elsewhere
    return {"name": tenant.name, "open_requests": open_requests, **counts}
