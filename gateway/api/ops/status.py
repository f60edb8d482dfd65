"""GET /status: the queues, the replicas, the batches and the use of each key, as they stand."""

from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse

from gateway.api.core.context import RequestContext
from gateway.api.core.route import Access, route
from gateway.models.served_model import ServedModel
from gateway.scheduler.tenant import Tenant
from gateway.storage.schema import Batch
from gateway.telemetry.metrics import Histogram
from gateway.workers.protocols import ReplicaHandle

CLASSES = ("interactive", "bulk")


@route("GET", "/status", Access.KEY)
async def status(context: RequestContext, request: Request) -> JSONResponse:
    """Show queues, replicas, batches and keys."""
    key, batches = context.key, context.app.batches.unfinished
    return JSONResponse(
        {
            "models": list(map(_model, context.visible_models)),
            "keys": list(map(_key, context.visible_tenants)),
            "batches": [_batch(b) for b in batches if key.is_admin or b.owner == key.owner],
        }
    )


def _model(served: ServedModel) -> dict[str, Any]:
    trouble, admission = served.dispatcher.trouble, served.dispatcher.admission
    classes = {
        name: {
            "waiting": waiting,
            "started": depth.jobs - waiting,
            "queued_tokens": depth.uncomputed_tokens,
        }
        for name, depth, waiting in zip(CLASSES, admission.depths, admission.waiting(), strict=True)
    }
    replicas = list(map(_replica, served.pool.handles))
    state = trouble.code if trouble else "ok"
    metrics = served.dispatcher.metrics
    return {
        "name": served.name,
        "status": state,
        "replicas": replicas,
        **classes,
        "prompt_tokens": metrics.prompt_tokens,
        "generated_tokens": sum(metrics.generated_tokens),
        "time_to_first_token": _totals(metrics.first_token),
        "inter_token_latency": _totals(metrics.gaps),
    }


def _totals(histogram: Histogram) -> dict[str, float]:
    return {"count": sum(histogram.counts), "seconds": histogram.sum}


def _batch(batch: Batch) -> dict[str, Any]:
    return {"id": batch.id, "status": batch.status, "request_counts": batch.request_counts}


def _replica(handle: ReplicaHandle) -> dict[str, Any]:
    replica = handle.replica
    return {
        **({"host": handle.host} if handle.host else {}),
        "state": handle.state,
        "restarts": handle.restarts,
        "slots": replica.slots if replica else 0,
        "running": replica.load.running if replica else 0,
        "kv_cache_usage": replica.load.kv_usage if replica else 0,
    }


def _key(tenant: Tenant) -> dict[str, Any]:
    counts = ("open_requests", "requests", "refusals", "prompt_tokens", "generated_tokens")
    return {"name": tenant.name, **{name: getattr(tenant, name) for name in counts}}
