"""Makes a generating route safe to retry: its reply is recorded, and clients read the record."""

import asyncio
import hashlib
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from gateway.api.body import read_fields
from gateway.api.caller import Caller
from gateway.api.idempotency.playback import Playback, record
from gateway.api.idempotency.store import AnswerStore, Entry
from gateway.api.reply import Endpoint
from shared.errors import ErrorCode, RequestError, invalid

MAX_KEY_LENGTH = 255


async def retriable(
    answers: AnswerStore, endpoint: Endpoint, caller: Caller, request: Request
) -> Response:
    fields = await read_fields(request)
    key = request.headers.get("idempotency-key", "").strip('"')
    last_event = request.headers.get("last-event-id")
    if not key:
        if last_event:
            raise invalid(None, "`Last-Event-ID` needs the first request's `Idempotency-Key`.")
        return await endpoint(caller, fields)
    if len(key) > MAX_KEY_LENGTH:
        raise invalid(None, f"`Idempotency-Key` is longer than {MAX_KEY_LENGTH} characters.")
    key = f"{caller.key.tenant.name}\0{key}"  # no other API key can reach it
    fingerprint = _fingerprint(request.scope["path"], fields)
    entry = answers.find(key, fingerprint)
    if last_event:
        return Playback(answers, *_place_of(entry, last_event), caller.keep_alive_seconds)
    if entry is None:
        entry = Entry(caller.key.tenant, key, fingerprint)
        answers.add(entry, 0, instead="without an `Idempotency-Key`")
        caller.retry_key = key
        entry.maker = asyncio.create_task(record(answers, entry, endpoint(caller, fields)))
        body = request.scope.pop("body")  # the job outlives its connection, and keeps its prompt
        entry.maker.add_done_callback(lambda _: body.release())
    return Playback(answers, entry, 0, caller.keep_alive_seconds)


def _fingerprint(path: str, fields: dict[str, Any]) -> bytes:
    try:
        return hashlib.sha256(msgspec.json.encode([path, fields], order="sorted")).digest()
    except RecursionError:
        raise invalid(None, "The body is nested too deeply.") from None


def _place_of(entry: Entry | None, last_event: str) -> tuple[Entry, int]:
    position = entry.recording.position_after(last_event) if entry else None
    if entry is None or position is None:
        raise RequestError(
            ErrorCode.STREAM_GONE,
            "This server holds no stream with that `Idempotency-Key` and `Last-Event-ID`. To get "
            "a whole answer, send the request without `Last-Event-ID`.",
        )
    return entry, position
