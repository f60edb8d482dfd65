"""A response as it is kept, in the store that also holds answers for retries."""

import asyncio
from dataclasses import dataclass, field

import msgspec
from msgspec.json import decode, encode

from gateway.api.core.body import MAX_BODY_BYTES
from gateway.api.core.context import RequestContext
from gateway.api.dialects.responses.encoder import ResponseEncoder, response_id_in
from gateway.api.dialects.responses.items import Item
from gateway.requests.generation import Generation
from gateway.requests.records import RecordStore, RequestRecord
from shared.errors import INTERNAL_FAULT, ErrorCode, Failure, RequestError, failure_of, invalid

_CANCELLED = Failure(ErrorCode.CLIENT_LEFT, "The response was cancelled.")
_NO_ROOM = Failure(ErrorCode.STORAGE_FULL, "The store of responses had no room for the output.")


class _Output(msgspec.Struct):
    output: list[Item]


@dataclass(eq=False, kw_only=True)
class StoredResponse(RequestRecord):
    """It has the whole conversation, so that it can be continued when earlier ones have gone."""

    is_persistent = True

    store: RecordStore
    history: bytes  # the items before the answer
    retry_key: str  # of the copy that an `Idempotency-Key` made
    is_background: bool
    running: tuple[Generation, ResponseEncoder] | None
    has_begun: asyncio.Event = field(default_factory=asyncio.Event)
    _body: bytes = b""

    @property
    def body(self) -> bytes:
        return encode(self.running[1].response()) if self.running else self._body

    @property
    def is_in_progress(self) -> bool:
        return self.running is not None and self.running[1].status == "in_progress"

    def output(self) -> list[Item]:
        return decode(self.body, type=_Output).output

    def cancel(self) -> None:
        if self.running and self.is_in_progress:
            generation, encoder = self.running
            encoder.failure_met = _CANCELLED
            generation.cancel(_CANCELLED)

    def begin(self) -> None:
        self._body = self.body
        self.store.add(self, len(self.history) + len(self._body), instead="with `store: false`")
        self.has_begun.set()

    def end(self, error: BaseException | None) -> None:
        assert self.running
        encoder = self.running[1]
        if self.store.holds(self):
            if self.is_in_progress:
                is_cancelled = isinstance(error, asyncio.CancelledError)
                fault = _CANCELLED if is_cancelled else INTERNAL_FAULT
                encoder.failure_met = failure_of(error, None, fault=fault) if error else fault
            body = self.body
            if not self.store.try_to_grow(self, len(body) - len(self._body)):
                body = encode(encoder.without_output(_NO_ROOM))
            self._body = body
        self.running = None
        self.store.on_reader_gone(self, has_all=not self.is_background)


class ResponseGeneration(Generation):
    stored: StoredResponse | None = None

    async def accepted(self) -> None:
        await super().accepted()
        if self.stored:
            self.stored.begin()

    def __exit__(self, kind: type | None, error: BaseException | None, _: object) -> None:
        super().__exit__(kind, error, None)
        if self.stored:
            self.stored.end(error)


def key_of(context: RequestContext, response_id: str) -> str:
    """No `Idempotency-Key` has this form, and no other API key can reach it."""
    return f"{context.key.tenant.name}\0\0{response_id}"


def find(context: RequestContext, response_id: str, field: str | None = None) -> StoredResponse:
    stored = None if context.is_batch_row else context.app.records.use(key_of(context, response_id))
    if not isinstance(stored, StoredResponse):
        where = f" of `{field}`" if field else ""
        raise RequestError(
            ErrorCode.NOT_FOUND,
            f"This server does not hold the response {response_id[:80]!r}{where}. Responses are "
            "kept in memory until it is needed for others, and only with `store: true`.",
            field,
        )
    return stored


def whole_history(
    context: RequestContext, previous_id: str | None, items: list[Item]
) -> list[Item]:
    """With what `previous_response_id` and references to items stand for."""
    history: list[Item] = []
    size = 0
    if previous_id:
        previous = find(context, previous_id, name := "previous_response_id")
        if previous.is_in_progress:
            raise invalid(name, f"The response of `{name}` is still in progress.")
        history = decode(previous.history, type=list[Item]) + previous.output()
        size = len(previous.history)
    outputs: dict[str, dict[str | None, Item]] = {}
    for item in items:
        if item.is_reference:
            if (response_id := response_id_in(item.id or "")) not in outputs:
                outputs[response_id] = {
                    i.id: i for i in find(context, response_id, "input").output()
                }
            if (found := outputs[response_id].get(item.id)) is None:
                raise invalid("input", f"`input` refers to an item that {response_id} lacks.")
            item = found
        if (size := size + len(encode(item))) > MAX_BODY_BYTES:
            raise invalid("input", f"With its history, `input` is over {MAX_BODY_BYTES} bytes.")
        history.append(item)
    return history
