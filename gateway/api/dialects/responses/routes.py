"""/v1/responses."""

import secrets
from typing import Annotated, Any

from msgspec import Meta, Struct
from msgspec.json import encode
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from gateway.api.core.body import convert, take
from gateway.api.core.chat.conversation import Conversation
from gateway.api.core.chat.turn import validate_turn
from gateway.api.core.context import RequestContext
from gateway.api.core.options import check_raw_fields, refuse_not_built
from gateway.api.core.playback import Playback
from gateway.api.core.reply import EventStream, Reply
from gateway.api.core.route import JSON_OR_EVENTS, Access, inference_route, route
from gateway.api.dialects.responses.background import Receipt, RecordedStream
from gateway.api.dialects.responses.encoder import ResponseEncoder, event_ending
from gateway.api.dialects.responses.items import Item, messages_of, without_hosted_fields
from gateway.api.dialects.responses.request import NOT_BUILT, ResponseRequest
from gateway.api.dialects.responses.stored import (
    ResponseGeneration,
    StoredResponse,
    find,
    key_of,
    whole_history,
)
from gateway.api.dialects.responses.tools import Toolbox, chat_choice
from shared.errors import invalid, unsupported


class Retrieval(Struct):
    stream: bool = False
    starting_after: Annotated[int, Meta(ge=-1, lt=2**63 - 1)] = -1


@inference_route("/v1/responses", Access.KEY, body=(ResponseRequest,), gives=JSON_OR_EVENTS)
async def create_response(context: RequestContext, fields: dict[str, Any]) -> Reply:
    """Create a response."""
    served, model = context.take_model(fields, for_chat=True)
    refuse_not_built(fields, NOT_BUILT)
    check_raw_fields(fields, served.disabled_options)
    body = _body(context, fields)
    given = [Item(role="user", content=body.input)] if isinstance(body.input, str) else body.input
    items = whole_history(context, body.previous_response_id, given)
    body.take_changes(items)
    toolbox = Toolbox(body.tools)
    response_id = f"resp_{secrets.token_hex(16)}"
    conversation = Conversation(
        messages=messages_of(body.instructions, items, served.takes_images),
        tools=toolbox.functions(),
        tool_choice=chat_choice(body.tool_choice),
        parallel_tool_calls=body.parallel_tool_calls,
        reasoning_effort=body.reasoning.effort,
        chat_template_kwargs=body.chat_template_kwargs,
    )
    request = await validate_turn(context, served, model, response_id, body, conversation)
    generation = ResponseGeneration(request)
    encoder = ResponseEncoder(generation, response_id, model, body, toolbox)
    if body.store:
        generation.stored = stored = StoredResponse(
            context.key.tenant,
            key_of(context, response_id),
            retry_key=context.retry_key,
            store=context.app.records,
            history=encode(items),
            is_background=body.background,
            running=(generation, encoder),
        )
        if body.background and body.stream:
            return RecordedStream(generation, encoder, context.keep_alive_seconds, stored)
        if body.background:
            return Receipt(generation, encoder, stored)
    if body.stream:
        return EventStream(generation, encoder, context.keep_alive_seconds)
    return Reply(generation, encoder)


@route("GET", "/v1/responses/{id}", Access.KEY, query=(Retrieval,), gives=JSON_OR_EVENTS)
async def retrieve_response(context: RequestContext, request: Request) -> Response:
    """Get a stored response, or its events."""
    stored = find(context, request.path_params["id"])
    query = take(dict(request.query_params), Retrieval)
    if not query.stream:
        if not stored.is_in_progress:
            stored.store.on_reader_gone(stored, has_all=True)
        return Response(stored.body, media_type="application/json")
    if not stored.recording.head:
        message = "`stream` needs a response that was created with `background` and `stream`."
        raise invalid("stream", message)
    after = query.starting_after
    position = 0 if after < 0 else stored.recording.position_after_text(event_ending(after))
    if position is None:
        raise invalid("starting_after", f"`starting_after` is {after}, which no event has had yet.")
    return Playback(stored.store, stored, position, context.keep_alive_seconds)


@route("POST", "/v1/responses/{id}/cancel", Access.KEY)
async def cancel_response(context: RequestContext, request: Request) -> Response:
    """Stop a response."""
    stored = find(context, request.path_params["id"])
    stored.cancel()
    return Response(stored.body, media_type="application/json")


@route("DELETE", "/v1/responses/{id}", Access.KEY)
async def delete_response(context: RequestContext, request: Request) -> JSONResponse:
    """Delete a stored response."""
    stored = find(context, response_id := request.path_params["id"])
    stored.cancel()
    for record in filter(None, (stored, stored.store.use(stored.retry_key))):
        stored.store.forget(record)
    return JSONResponse({"id": response_id, "object": "response", "deleted": True})


def _body(context: RequestContext, fields: dict[str, Any]) -> ResponseRequest:
    if "messages" in fields and "input" not in fields:
        raise invalid(
            "input", "This route takes `input`. For `messages`, use /v1/chat/completions."
        )
    if isinstance(fields.get("input"), list):
        fields["input"] = list(map(without_hosted_fields, fields["input"]))
    body = convert(fields, ResponseRequest)
    if context.is_batch_row:
        body.store = False
        if body.background or body.previous_response_id:
            name = "background" if body.background else "previous_response_id"
            raise unsupported(name, f"A row of a batch cannot have `{name}`.")
    if body.background and not body.store:
        raise invalid("background", "`background` needs `store: true`.")
    return body
