"""Makes an inference route safe to retry: its reply is recorded, and clients read the record."""

import asyncio
import hashlib
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from gateway.api.core.body import read_fields
from gateway.api.core.context import RequestContext
from gateway.api.core.playback import Playback, record_reply
from gateway.api.core.route import InferenceRoute
from gateway.requests.records import RequestRecord
from shared.errors import ErrorCode, RequestError, invalid

MAX_KEY_LENGTH = 255


async def call_or_replay(
    route: InferenceRoute, context: RequestContext, request: Request
) -> Response:
    fields, records = await read_fields(request), context.app.records
    key = request.headers.get("idempotency-key", "").strip('"')
    last_event = request.headers.get("last-event-id")
    if not key:
        if last_event:
            raise invalid(None, "`Last-Event-ID` needs the first request's `Idempotency-Key`.")
        return await route.handler(context, fields)
    if len(key) > MAX_KEY_LENGTH:
        raise invalid(None, f"`Idempotency-Key` is longer than {MAX_KEY_LENGTH} characters.")
    key = f"{context.key.tenant.name}\0{key}"  # no other API key can reach it
    fingerprint = _fingerprint(request.scope["path"], fields)
    record = records.find(key, fingerprint)
    if last_event:
        return Playback(records, *_place_of(record, last_event), context.keep_alive_seconds)
    if record is None:
        record = RequestRecord(context.key.tenant, key, fingerprint)
        records.add(record, 0, instead="without an `Idempotency-Key`")
        context.retry_key = key
        record.task = asyncio.create_task(
            record_reply(records, record, route.handler(context, fields))
        )
        body = request.scope.pop("body")  # the job outlives its connection, and keeps its prompt
        record.task.add_done_callback(lambda _: body.release())
    return Playback(records, record, 0, context.keep_alive_seconds)


def _fingerprint(path: str, fields: dict[str, Any]) -> bytes:
    try:
        return hashlib.sha256(msgspec.json.encode([path, fields], order="sorted")).digest()
    except RecursionError:
        raise invalid(None, "The body is nested too deeply.") from None


def _place_of(record: RequestRecord | None, last_event: str) -> tuple[RequestRecord, int]:
    position = record.recording.position_after(last_event) if record else None
    if record is None or position is None:
        raise RequestError(
            ErrorCode.STREAM_GONE,
            "This server holds no stream with that `Idempotency-Key` and `Last-Event-ID`. To get "
            "a whole answer, send the request without `Last-Event-ID`.",
        )
    return record, position
