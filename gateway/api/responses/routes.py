"""/v1/responses."""

import secrets
from typing import Annotated, Any

from msgspec import Meta, Struct
from msgspec.json import encode
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from gateway.api.body import convert, take
from gateway.api.caller import Caller
from gateway.api.idempotency.playback import Playback
from gateway.api.openai.conversation import Conversation
from gateway.api.openai.ruled_out import refuse_not_built, refuse_ruled_out
from gateway.api.reply import EventStream, Reply
from gateway.api.responses.background import Receipt, RecordedStream
from gateway.api.responses.encoder import ResponseEncoder, event_ending
from gateway.api.responses.items import Item, messages_of, without_hosted_fields
from gateway.api.responses.request import NOT_BUILT, ResponseRequest
from gateway.api.responses.stored import (
    OWN_NAMES,
    ResponseGeneration,
    StoredResponse,
    find,
    key_of,
    whole_history,
)
from gateway.api.responses.tools import Toolbox, chat_choice
from gateway.api.turn.order import fields_renamed, generation_for_turn
from shared.errors import invalid, unsupported


class Retrieval(Struct):
    stream: bool = False
    starting_after: Annotated[int, Meta(ge=-1, lt=2**63 - 1)] = -1


async def create_response(caller: Caller, fields: dict[str, Any]) -> Reply:
    service, model = caller.resolve_for("completion", fields.pop("model", None), for_chat=True)
    refuse_not_built(fields, NOT_BUILT)
    refuse_ruled_out(fields, service.settings.disabled_options)
    body = _body(caller, fields)
    given = [Item(role="user", content=body.input)] if isinstance(body.input, str) else body.input
    items = whole_history(caller, body.previous_response_id, given)
    body.take_changes(items)
    toolbox = Toolbox(body.tools)
    response_id = f"resp_{secrets.token_hex(16)}"
    with fields_renamed(OWN_NAMES):
        conversation = Conversation(
            messages=messages_of(body.instructions, items, service.takes_images),
            tools=toolbox.functions(),
            tool_choice=chat_choice(body.tool_choice),
            parallel_tool_calls=body.parallel_tool_calls,
            reasoning_effort=body.reasoning.effort,
            chat_template_kwargs=body.chat_template_kwargs,
        )
        generation = await generation_for_turn(
            ResponseGeneration, caller, service, model, response_id, body, conversation
        )
    encoder = ResponseEncoder(generation, response_id, model, body, toolbox)
    if body.store and caller.answers:
        generation.stored = stored = StoredResponse(
            caller.key.tenant,
            key_of(caller, response_id),
            retry_key=caller.retry_key,
            store=caller.answers,
            history=encode(items),
            is_background=body.background,
            running=(generation, encoder),
        )
        if body.background and body.stream:
            return RecordedStream(generation, encoder, caller.keep_alive_seconds, stored)
        if body.background:
            return Receipt(generation, encoder, stored)
    if body.stream:
        return EventStream(generation, encoder, caller.keep_alive_seconds)
    return Reply(generation, encoder)


async def retrieve_response(caller: Caller, request: Request) -> Response:
    stored = find(caller, request.path_params["id"])
    query = take(dict(request.query_params), Retrieval)
    if not query.stream:
        if not stored.is_in_progress:
            stored.store.on_departure(stored, has_all=True)
        return Response(stored.body, media_type="application/json")
    if not stored.recording.head:
        message = "`stream` needs a response that was created with `background` and `stream`."
        raise invalid("stream", message)
    after = query.starting_after
    position = 0 if after < 0 else stored.recording.position_after_text(event_ending(after))
    if position is None:
        raise invalid("starting_after", f"`starting_after` is {after}, which no event has had yet.")
    return Playback(stored.store, stored, position, caller.keep_alive_seconds)


async def cancel_response(caller: Caller, request: Request) -> Response:
    stored = find(caller, request.path_params["id"])
    stored.cancel()
    return Response(stored.body, media_type="application/json")


async def delete_response(caller: Caller, request: Request) -> JSONResponse:
    stored = find(caller, response_id := request.path_params["id"])
    stored.cancel()
    for entry in filter(None, (stored, stored.store.use(stored.retry_key))):
        stored.store.forget(entry)
    return JSONResponse({"id": response_id, "object": "response", "deleted": True})


def _body(caller: Caller, fields: dict[str, Any]) -> ResponseRequest:
    if "messages" in fields and "input" not in fields:
        raise invalid(
            "input", "This route takes `input`. For `messages`, use /v1/chat/completions."
        )
    if isinstance(fields.get("input"), list):
        fields["input"] = list(map(without_hosted_fields, fields["input"]))
    body = convert(fields, ResponseRequest)
    if caller.answers is None:
        body.store = False
        if body.background or body.previous_response_id:
            name = "background" if body.background else "previous_response_id"
            raise unsupported(name, f"A row of a batch cannot have `{name}`.")
    if body.background and not body.store:
        raise invalid("background", "`background` needs `store: true`.")
    return body
