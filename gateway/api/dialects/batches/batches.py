"""/v1/batches."""

import re
from typing import Any

from msgspec import Struct, field
from starlette.requests import Request
from starlette.responses import Response

from gateway.api.core.admin_log import log_if_admin
from gateway.api.core.body import convert, json_response, read_fields
from gateway.api.core.context import RequestContext
from gateway.api.core.route import Access, route
from gateway.api.core.sampling import Metadata
from gateway.api.dialects.batches.listing import (
    MAX_SECONDS,
    ExpiresAfter,
    Paging,
    list_response,
    page_of,
)
from gateway.storage.schema import Batch, Status, new_id, now
from shared.errors import invalid

_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}


class NewBatch(Struct):
    input_file_id: str
    endpoint: str
    completion_window: str = "24h"
    metadata: Metadata | None = None
    output_expires_after: ExpiresAfter = field(default_factory=ExpiresAfter)


@route("POST", "/v1/batches", Access.KEY, body=(NewBatch,))
async def create_batch(context: RequestContext, request: Request) -> Response:
    """Start a batch."""
    body = convert(await read_fields(request), NewBatch)
    if body.endpoint not in (routes := context.app.inference_routes):
        raise invalid("endpoint", f"`endpoint` must be one of {', '.join(routes)}.")
    created_at = now()
    batch = Batch(
        id=new_id("batch_"),
        owner=context.key.owner,
        input_file_id=body.input_file_id,
        endpoint=body.endpoint,
        completion_window=body.completion_window,
        metadata=body.metadata,
        created_at=created_at,
        expires_at=created_at + _seconds(body.completion_window),
        results_kept_seconds=body.output_expires_after.seconds,
        models=list(context.models),
        default_model=context.resolve(None)[1],
    )
    return json_response(_shown(context, await context.app.batches.create(batch)))


@route("GET", "/v1/batches", Access.KEY, query=(Paging,))
async def list_batches(context: RequestContext, request: Request) -> Response:
    """List the batches."""
    page = page_of(request, default_limit=20, max_limit=100)
    batches = await (await context.app.batches.store()).batches(context.key.owner, page)
    return list_response([_shown(context, batch) for batch in batches], page)


@route("GET", "/v1/batches/{id}", Access.KEY)
async def retrieve_batch(context: RequestContext, request: Request) -> Response:
    """Get a batch."""
    store = await context.app.batches.store()
    batch = await store.batch(context.key.owner, request.path_params["id"])
    return json_response(_shown(context, batch))


@route("POST", "/v1/batches/{id}/cancel", Access.KEY)
async def cancel_batch(context: RequestContext, request: Request) -> Response:
    """Cancel a batch."""
    batch = await context.app.batches.cancel(context.key.may_remove_from, request.path_params["id"])
    log_if_admin(request, "cancel batch", batch.id)
    return json_response(_shown(context, batch))


def _seconds(window: str) -> int:
    found = re.fullmatch(r"([0-9]{1,9}) ?([smhd])", window.strip().lower())
    if not found or not 0 < (seconds := int(found[1]) * _UNIT_SECONDS[found[2]]) <= MAX_SECONDS:
        message = '`completion_window` must be a time of up to 365 days, such as "24h" or "7d".'
        raise invalid("completion_window", message)
    return seconds


def _shown(context: RequestContext, batch: Batch) -> dict[str, Any]:
    progress = batch.progress
    output, errors = progress.output, progress.errors
    problems = [trouble] if (trouble := context.app.batches.trouble_of(batch)) else batch.problems
    return {
        "id": batch.id,
        "object": "batch",
        "endpoint": batch.endpoint,
        "model": batch.models[0] if len(batch.models) == 1 else None,
        "status": batch.status,
        "errors": {"object": "list", "data": problems} if problems else None,
        "input_file_id": batch.input_file_id,
        "output_file_id": output.file_id if output.rows else None,
        "error_file_id": errors.file_id if errors.rows else None,
        "completion_window": batch.completion_window,
        "created_at": batch.created_at,
        "expires_at": batch.expires_at,
        **{f"{s}_at": batch.times.get(s) for s in Status if s != Status.VALIDATING},
        "request_counts": batch.request_counts,
        "usage": {
            "input_tokens": progress.input_tokens,
            "input_tokens_details": {"cached_tokens": progress.cached_tokens},
            "output_tokens": progress.output_tokens,
            "output_tokens_details": {"reasoning_tokens": progress.reasoning_tokens},
            "total_tokens": progress.input_tokens + progress.output_tokens,
        },
        "metadata": batch.metadata,
    }
