"""A response as it is kept: in its request's record, with only its own turn of the conversation."""

import msgspec
from msgspec.json import decode, encode

from gateway.api.core.body import MAX_BODY_BYTES
from gateway.api.core.context import RequestContext
from gateway.api.core.reply import Encoder, Reply
from gateway.api.dialects.responses.encoder import ResponseHead, response_id_in, response_of
from gateway.api.dialects.responses.items import Item
from gateway.requests.generation import Generation, TokenUsage
from gateway.requests.records.recorder import decode_entry
from gateway.storage.record_schema import Entry, Part, Row
from shared.errors import ErrorCode, RequestError, invalid

PREFIX = "resp_"

_decode_items = msgspec.json.Decoder(list[Item]).decode


class Receipt(Reply):
    """The reply to a request with `background: true`: the response as it stands."""

    def __init__(self, generation: Generation, encoder: Encoder, context: RequestContext) -> None:
        super().__init__(generation, encoder)
        generation.stream()  # so that a poll or a cancel finds the text
        self._context = context

    async def whole(self) -> tuple[bytes, TokenUsage]:
        with self.source:
            body = await body_of(self._context, PREFIX + self._context.record_id)
        return body, self._encoder.usage()


def first_parts(head: ResponseHead, generation: Generation, items: list[Item]) -> dict[Part, bytes]:
    head.prompt_tokens = generation.prompt_tokens
    return {Part.HEAD: encode(head), Part.INPUT: encode(items)}


def conclude(head: bytes, entries: list[Entry]) -> dict[Part, bytes]:
    response = response_of(decode(head, type=ResponseHead), entries)
    output = msgspec.convert(response["output"], list[Item])
    return {Part.RESPONSE: encode(response), Part.OUTPUT: encode(output)}


async def find(
    context: RequestContext,
    response_id: str,
    *parts: Part,
    field: str | None = None,
    to_remove: bool = False,
) -> Row:
    owner = context.key.may_remove_from if to_remove else context.key.owner
    record = response_id.removeprefix(PREFIX)
    row = await context.app.records.database.run(lambda t: t.stored(owner, record, list(parts)))
    if row is None or context.is_batch_row or record == response_id:
        where = f" of `{field}`" if field else ""
        days = context.app.config.memory.stored_response_days
        raise RequestError(
            ErrorCode.NOT_FOUND,
            f"This server does not hold the response {response_id[:80]!r}{where} for this key. "
            f"A response is kept only with `store: true`, for {days:g} days, or until it is "
            "deleted or its room is needed.",
            field,
        )
    return row


async def body_of(context: RequestContext, response_id: str) -> bytes:
    row = await find(context, response_id, Part.HEAD, Part.RESPONSE)
    if row.is_running:
        entries = await context.app.records.entries(row.id)
        row = await find(context, response_id, Part.HEAD, Part.RESPONSE)  # it may just have ended
    if not row.is_running:
        return row.parts[Part.RESPONSE]
    head = decode(row.parts[Part.HEAD], type=ResponseHead)
    return encode(response_of(head, list(map(decode_entry, entries))))


async def conversation_of(
    context: RequestContext, record: str
) -> list[tuple[list[Item], list[Item]]]:
    """The input and the output of each turn up to this one."""
    turns = await context.app.records.database.run(lambda table: table.turns(record))
    return [(_decode_items(given), _decode_items(output or b"[]")) for given, output in turns]


async def with_history(
    context: RequestContext, previous_id: str | None, given: list[Item]
) -> tuple[list[Item], list[Item]]:
    """What `previous_response_id` stands for, and the given items with no references among them."""
    turns = await conversation_of(context, context.record_id) if context.is_repeat else []
    if turns:  # what it referred to may have been deleted since
        given, _ = turns.pop()
    elif previous_id:
        previous = await find(context, previous_id, field=(name := "previous_response_id"))
        if previous.is_running:
            raise invalid(name, f"The response of `{name}` is still in progress.")
        context.app.records.note_read(previous.id, has_all=True)
        turns = await conversation_of(context, previous.id)
    history = [item for turn in turns for items in turn for item in items]
    size, items = len(encode(history)), []
    outputs: dict[str, dict[str | None, Item]] = {}
    for item in given:
        if item.is_reference:
            if (response_id := response_id_in(item.id or "")) not in outputs:
                row = await find(context, response_id, Part.OUTPUT, field="input")
                outputs[response_id] = {
                    i.id: i for i in _decode_items(row.parts.get(Part.OUTPUT, b"[]"))
                }
            if (found := outputs[response_id].get(item.id)) is None:
                raise invalid("input", f"`input` refers to an item that {response_id} lacks.")
            item = found
        if (size := size + len(encode(item))) > MAX_BODY_BYTES:
            raise invalid("input", f"With its history, `input` is over {MAX_BODY_BYTES} bytes.")
        items.append(item)
    return history, items
