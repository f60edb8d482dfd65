"""GET /status: the queues, the replicas, the batches and the use of each key, as they stand."""

from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse

from gateway.api.batches.batches import request_counts
from gateway.api.caller import Caller
from gateway.api.service import Service
from gateway.batches.desk import Desk
from gateway.batches.records import Batch
from gateway.pool.seats import Seat
from gateway.queue.meter import Histogram
from gateway.queue.tenant import Tenant

CLASSES = ("interactive", "bulk")


async def status(desk: Desk, caller: Caller, request: Request) -> JSONResponse:
    key = caller.key
    return JSONResponse(
        {
            "models": list(map(_model, caller.visible_services)),
            "keys": list(map(_key, caller.visible_tenants)),
            "batches": [_batch(b) for b in desk.unfinished if key.is_admin or b.owner == key.owner],
        }
    )


def _model(service: Service) -> dict[str, Any]:
    trouble, backlog = service.dispatcher.trouble, service.dispatcher.backlog
    classes = {
        name: {
            "waiting": waiting,
            "started": held.jobs - waiting,
            "queued_tokens": held.unread_tokens,
        }
        for name, held, waiting in zip(CLASSES, backlog.held, backlog.waiting(), strict=True)
    }
    replicas = list(map(_replica, service.pool.seats))
    state = trouble.code if trouble else "ok"
    meter = service.dispatcher.meter
    return {
        "name": service.name,
        "status": state,
        "replicas": replicas,
        **classes,
        "prompt_tokens": meter.prompt_tokens,
        "generated_tokens": sum(meter.generated_tokens),
        "time_to_first_token": _totals(meter.first_token),
        "inter_token_latency": _totals(meter.gaps),
    }


def _totals(histogram: Histogram) -> dict[str, float]:
    return {"count": sum(histogram.counts), "seconds": histogram.sum}


def _batch(batch: Batch) -> dict[str, Any]:
    return {"id": batch.id, "status": batch.status, "request_counts": request_counts(batch)}


def _replica(seat: Seat) -> dict[str, Any]:
    replica = seat.replica
    return {
        **({"host": seat.host} if seat.host else {}),
        "state": seat.state,
        "restarts": seat.restarts,
        "slots": replica.slots if replica else 0,
        "running": replica.load.running if replica else 0,
        "kv_cache_usage": replica.load.kv_usage if replica else 0,
    }


def _key(tenant: Tenant) -> dict[str, Any]:
    counts = ("open_requests", "requests", "refusals", "prompt_tokens", "generated_tokens")
    return {"name": tenant.name, **{name: getattr(tenant, name) for name in counts}}
