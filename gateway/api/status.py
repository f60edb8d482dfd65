"""GET /status: the queues, the replicas and the use of each key, as they stand."""

from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse

from gateway.api.caller import Caller
from gateway.api.service import Service
from gateway.pool.supervisor import Supervisor
from gateway.queue.tenant import Tenant

CLASSES = ("interactive", "bulk")


async def status(caller: Caller, request: Request) -> JSONResponse:
    models = [_model(service) for service in caller.visible_services]
    return JSONResponse({"models": models, "keys": list(map(_key, caller.visible_tenants))})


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
    replicas = list(map(_replica, service.pool.supervisors))
    state = trouble.code if trouble else "ok"
    return {"name": service.name, "status": state, "replicas": replicas, **classes}


def _replica(supervisor: Supervisor) -> dict[str, Any]:
    replica = supervisor.replica
    return {
        "state": supervisor.state,
        "restarts": supervisor.restarts,
        "slots": replica.slots if replica else 0,
        "running": replica.load.running if replica else 0,
        "kv_cache_usage": replica.load.kv_usage if replica else 0,
    }


def _key(tenant: Tenant) -> dict[str, Any]:
    counts = ("open_requests", "requests", "refusals", "prompt_tokens", "generated_tokens")
    return {"name": tenant.name, **{name: getattr(tenant, name) for name in counts}}
