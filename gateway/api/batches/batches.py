"""/v1/batches."""

import re
from typing import Any

from msgspec import Struct, field
from starlette.requests import Request
from starlette.responses import Response

from gateway.api.batches.listing import (
    MAX_SECONDS,
    ExpiresAfter,
    json_response,
    list_response,
    page_of,
)
from gateway.api.body import convert, read_fields
from gateway.api.caller import Caller
from gateway.api.generating import GENERATING_ROUTES
from gateway.api.openai.request import Metadata
from gateway.batches.desk import Desk
from gateway.batches.records import Batch, Status, new_id, now
from gateway.batches.store import Store
from shared.errors import invalid

_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}


class NewBatch(Struct):
    input_file_id: str
    endpoint: str
    completion_window: str = "24h"
    metadata: Metadata | None = None
    output_expires_after: ExpiresAfter = field(default_factory=ExpiresAfter)


async def create_batch(desk: Desk, caller: Caller, request: Request) -> Response:
    body = convert(await read_fields(request), NewBatch)
    if body.endpoint not in GENERATING_ROUTES:
        raise invalid("endpoint", f"`endpoint` must be one of {', '.join(GENERATING_ROUTES)}.")
    created_at = now()
    batch = Batch(
        id=new_id("batch_"),
        owner=caller.key.owner,
        input_file_id=body.input_file_id,
        endpoint=body.endpoint,
        completion_window=body.completion_window,
        metadata=body.metadata,
        created_at=created_at,
        expires_at=created_at + _seconds(body.completion_window),
        results_kept_seconds=body.output_expires_after.seconds,
        models=list(caller.models),
        default_model=caller.resolve(None)[1],
    )
    return json_response(_shown(desk, await desk.create(batch)))


async def list_batches(desk: Desk, caller: Caller, request: Request) -> Response:
    page = page_of(request, default_limit=20, max_limit=100)
    batches = await (await desk.storage()).call(Store.batches, caller.key.owner, page)
    return list_response([_shown(desk, batch) for batch in batches], page)


async def retrieve_batch(desk: Desk, caller: Caller, request: Request) -> Response:
    storage = await desk.storage()
    batch = await storage.call(Store.batch, caller.key.owner, request.path_params["id"])
    return json_response(_shown(desk, batch))


async def cancel_batch(desk: Desk, caller: Caller, request: Request) -> Response:
    batch = await desk.cancel(caller.key.may_remove_from, request.path_params["id"])
    return json_response(_shown(desk, batch))


def request_counts(batch: Batch) -> dict[str, int]:
    output, errors = batch.progress.output, batch.progress.errors
    return {"total": batch.total, "completed": output.rows, "failed": errors.rows}


def _seconds(window: str) -> int:
    found = re.fullmatch(r"([0-9]{1,9}) ?([smhd])", window.strip().lower())
    if not found or not 0 < (seconds := int(found[1]) * _UNIT_SECONDS[found[2]]) <= MAX_SECONDS:
        message = '`completion_window` must be a time of up to 365 days, such as "24h" or "7d".'
        raise invalid("completion_window", message)
    return seconds


def _shown(desk: Desk, batch: Batch) -> dict[str, Any]:
    progress = batch.progress
    output, errors = progress.output, progress.errors
    problems = [trouble] if (trouble := desk.trouble_of(batch)) else batch.problems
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
        "request_counts": request_counts(batch),
        "usage": {
            "input_tokens": progress.input_tokens,
            "input_tokens_details": {"cached_tokens": progress.cached_tokens},
            "output_tokens": progress.output_tokens,
            "output_tokens_details": {"reasoning_tokens": progress.reasoning_tokens},
            "total_tokens": progress.input_tokens + progress.output_tokens,
        },
        "metadata": batch.metadata,
    }
