"""Calls an inference route. A request with an `Idempotency-Key`, or a stored one, gets a record.

To retry or resume one, its handler is called again, and so makes the same encoder.
"""

import asyncio
import contextlib
import hashlib
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from gateway.api.core.body import decode_fields, read_body
from gateway.api.core.connection import OnDisconnect
from gateway.api.core.context import AppState, RequestContext
from gateway.api.core.playback import LastSeen, Playback, short_name
from gateway.api.core.reply import CLIENT_LEFT, Reply, Stream
from gateway.api.core.route import InferenceRoute
from gateway.requests.generation import Generation
from gateway.requests.records.cursor import Cursor
from gateway.requests.records.recorder import Recorder
from gateway.scheduler.router import WEIGHTS_CHANGED
from gateway.storage.record_schema import About, NewRecord, Part, Row
from shared.errors import ErrorCode, RequestError, invalid
from shared.wire import PreparedRequest

MAX_KEY_LENGTH = 255
POLL_SECONDS = 0.02

_decode_prepared = msgspec.msgpack.Decoder(dict[int, PreparedRequest]).decode


async def call_or_replay(
    route: InferenceRoute, context: RequestContext, request: Request
) -> Response:
    raw, fields = await read_body(request)
    key = request.headers.get("idempotency-key", "").strip('"')
    last_event = request.headers.get("last-event-id")
    if last_event and not key:
        raise invalid(None, "`Last-Event-ID` needs the first request's `Idempotency-Key`.")
    if len(key) > MAX_KEY_LENGTH:
        raise invalid(None, f"`Idempotency-Key` is longer than {MAX_KEY_LENGTH} characters.")
    if not key:
        reply = await route.handler(context, fields)
        return _Recorded(route, context, raw).of(reply) if reply.storing else reply
    recorded = _Recorded(route, context, raw, key, _fingerprint(route.path, fields))
    if replay := await recorded.replay(last_event):
        return replay
    if last_event:
        raise _stream_gone()
    return recorded.of(await route.handler(context, fields))


async def revive(app: AppState, row: Row, recorder: Recorder) -> Generation:
    """The generation that carries on a record whose front has gone."""
    key = app.keyring.of_owner(row.owner)
    if key is None or (route := app.inference_routes.get(row.about.path)) is None:
        message = "The answer was interrupted, and the server no longer has its API key or route."
        raise RequestError(ErrorCode.SHUTTING_DOWN, message)
    context = RequestContext(app, key, row.about.request_id, route.task)
    served, _ = context.resolve(row.about.model, for_chat=True)
    # A front that is stopping leaves it for the next.
    while (not served.is_settled or served.dispatcher.is_closing) and not recorder.cancellation:
        served.ask_for_load(context.is_bulk(is_flex=False))
        await asyncio.sleep(POLL_SECONDS)
    if not recorder.cancellation:
        generation = (await _call_again(route, context, row, row.parts[Part.REQUEST])).generation
    if recorder.cancellation:
        raise RequestError.of(recorder.cancellation)
    if not (progress := recorder.progress()):
        generation.prepared = {}
    elif served.settings_hash != row.about.settings_hash:
        raise RequestError.of(WEIGHTS_CHANGED)
    generation.resume(progress)
    generation.counts_at_exit = False
    return generation


class _Recorded(Response):
    def __init__(
        self,
        route: InferenceRoute,
        context: RequestContext,
        raw: bytes,
        key: str | None = None,
        fingerprint: bytes = b"",
    ) -> None:
        self._route = route
        self._context = context
        self._raw = raw
        self._key = key
        self._fingerprint = fingerprint
        self._has_left = False

    def of(self, reply: Reply) -> Response:
        self._reply = reply
        return self

    async def replay(self, last_event: str | None = None) -> Response | None:
        """None if no record has the key."""
        context, key, records = self._context, str(self._key), self._context.app.records
        row = await records.database.run(lambda table: table.by_retry_key(context.key.owner, key))
        if row is None:
            return None
        if row.about.fingerprint != self._fingerprint:
            message = "This `Idempotency-Key` was already used for another request."
            raise RequestError(ErrorCode.IDEMPOTENCY_CONFLICT, message)
        if not context.can_resolve(row.about.model):  # an earlier server had the same folder
            await records.delete(row.id)
            return None
        if last_event and not last_event.startswith(short_name(row.id)):
            raise _stream_gone()
        reply = await _call_again(self._route, context, row, self._raw)
        seen = LastSeen(lambda at: at.id == last_event, _stream_gone()) if last_event else None
        return self._playback(reply, row.id, seen)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        generation, records = self._reply.generation, self._context.app.records
        generation.counts_at_exit = False
        with contextlib.ExitStack() as running:
            running.callback(scope.pop("body").release)  # the job may outlive its connection
            running.enter_context(generation)
            with OnDisconnect(receive, self._leave):
                await generation.accepted()
            if self._has_left:  # its jobs are cancelled, so a retry must find no record
                raise RequestError.of(CLIENT_LEFT)
            is_first = await records.begin(new := self._new_record(), generation, running)
        response = self._playback(self._reply, new.id) if is_first else await self.replay()
        if response is None:
            message = "Another request with this `Idempotency-Key` has just failed. Try again."
            raise RequestError(ErrorCode.CONFLICT, message)
        await response(scope, receive, send)

    def _leave(self) -> None:
        self._has_left = True
        self._reply.generation.cancel(CLIENT_LEFT)

    def _new_record(self) -> NewRecord:
        context, storing = self._context, self._reply.storing
        assert context.model
        served, name = context.model
        is_background = storing is not None and storing.is_background
        about = About(
            path=self._route.path,
            model=name,
            settings_hash=served.settings_hash,
            request_id=context.request_id,
            created_at=context.created_at,
            fingerprint=self._fingerprint,
            is_background=is_background,
            keeps_entries=is_background and isinstance(self._reply, Stream),
        )
        parts = storing.parts() if storing else {}
        if self._key or is_background:
            prepared = msgspec.msgpack.encode(self._reply.generation.prepared)
            parts |= {Part.REQUEST: self._raw, Part.PREPARED: prepared}
        parent = storing.parent if storing else None
        return NewRecord(context.record_id, context.key.owner, about, parts, self._key, parent)

    def _playback(self, reply: Reply, record: str, seen: LastSeen | None = None) -> Playback:
        context, generation = self._context, reply.generation
        cursor = Cursor(context.app.records, record, generation, generation.is_buffered)
        return Playback(reply, cursor, context.keep_alive_seconds, bool(self._key), seen)


async def _call_again(
    route: InferenceRoute, context: RequestContext, row: Row, raw: bytes
) -> Reply:
    context.request_id, context.created_at = row.about.request_id, row.about.created_at
    context.recorded_as = row.id
    context.is_repeat = True
    reply = await route.handler(context, decode_fields(raw) | {"model": row.about.model})
    reply.generation.prepared = _decode_prepared(row.parts[Part.PREPARED])
    return reply


def _fingerprint(path: str, fields: dict[str, Any]) -> bytes:
    try:
        return hashlib.sha256(msgspec.json.encode([path, fields], order="sorted")).digest()
    except RecursionError:
        raise invalid(None, "The body is nested too deeply.") from None


def _stream_gone() -> RequestError:
    return RequestError(
        ErrorCode.STREAM_GONE,
        "This server holds no stream with that `Idempotency-Key` and `Last-Event-ID`. To get "
        "a whole answer, send the request without `Last-Event-ID`.",
    )
