"""/v1/responses."""

from functools import partial
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from gateway.api.core.admin_log import log_if_admin
from gateway.api.core.body import convert, read_fields, take
from gateway.api.core.chat.conversation import Conversation
from gateway.api.core.chat.turn import count_prompt_tokens, validate_turn
from gateway.api.core.context import RequestContext
from gateway.api.core.options import check_raw_fields, refuse_not_built
from gateway.api.core.playback import LastSeen, Playback
from gateway.api.core.reply import EventStream, Reply, Storing
from gateway.api.core.route import JSON_OR_EVENTS, Access, Model, inference_route, route
from gateway.api.dialects.responses.codex import CodexStream, is_codex
from gateway.api.dialects.responses.encoder import ResponseEncoder, ResponseHead, head_of
from gateway.api.dialects.responses.items import Item, messages_of, without_hosted_fields
from gateway.api.dialects.responses.request import NOT_BUILT, ResponseRequest
from gateway.api.dialects.responses.stored import (
    PREFIX,
    Receipt,
    body_of,
    find,
    first_parts,
    with_history,
)
from gateway.api.dialects.responses.tools import Toolbox, chat_choice
from gateway.models.served_model import ServedModel
from gateway.requests.generation import Generation
from gateway.requests.records.cursor import Cursor
from gateway.storage.record_schema import Part
from shared.errors import invalid, unsupported


class Retrieval(Struct):
    stream: bool = False
    starting_after: Annotated[int, Meta(ge=-1, lt=2**63 - 1)] = -1


@inference_route("/v1/responses", Access.KEY, body=(ResponseRequest,), gives=JSON_OR_EVENTS)
async def create_response(context: RequestContext, fields: dict[str, Any]) -> Reply:
    """Create a response."""
    served, model = context.take_model(fields, for_chat=True)
    body = _body(context, served, fields)
    conversation, given, toolbox = await _conversation(context, served, body)
    response_id = PREFIX + context.record_id
    request = await validate_turn(context, served, model, response_id, body, conversation)
    generation = Generation(request)
    head = head_of(response_id, model, body, toolbox, request)
    encoder = ResponseEncoder(head, generation)
    if body.stream:
        kind = CodexStream if is_codex(context) else EventStream
        reply: Reply = kind(generation, encoder, context.keep_alive_seconds)
    else:
        reply = (
            Receipt(generation, encoder, context) if body.background else Reply(generation, encoder)
        )
    if body.store:
        parent = (
            body.previous_response_id.removeprefix(PREFIX) if body.previous_response_id else None
        )
        reply.storing = Storing(
            partial(first_parts, head, generation, given), parent, body.background
        )
    return reply


@route("POST", "/v1/responses/input_tokens", Access.KEY, body=(Model, ResponseRequest))
async def count_input_tokens(context: RequestContext, request: Request) -> JSONResponse:
    """Count the tokens of a response's input."""
    fields = await read_fields(request)
    served, _ = context.take_model(fields, for_chat=True)
    conversation, *_ = await _conversation(context, served, _body(context, served, fields))
    tokens = await count_prompt_tokens(context, conversation, "input")
    return JSONResponse({"object": "response.input_tokens", "input_tokens": tokens})


@route("GET", "/v1/responses/{id}", Access.KEY, query=(Retrieval,), gives=JSON_OR_EVENTS)
async def retrieve_response(context: RequestContext, request: Request) -> Response:
    """Get a stored response, or its events."""
    response_id, records = request.path_params["id"], context.app.records
    query = take(dict(request.query_params), Retrieval)
    row = await find(context, response_id, *[Part.HEAD] * query.stream)
    if not query.stream:
        if not row.is_running:
            records.note_read(row.id, has_all=True)
        return Response(await body_of(context, response_id), media_type="application/json")
    if not row.about.keeps_entries:
        message = "`stream` needs a response that was created with `background` and `stream`."
        raise invalid("stream", message)
    after = query.starting_after
    unknown = invalid("starting_after", f"`starting_after` is {after}, which no event has had yet.")
    seen = LastSeen(lambda place: place.number == after, unknown) if after >= 0 else None
    head = msgspec.json.decode(row.parts[Part.HEAD], type=ResponseHead)
    cursor = Cursor(records, row.id, head)
    stream = EventStream(cursor, ResponseEncoder(head, head), context.keep_alive_seconds)
    return Playback(stream, cursor, context.keep_alive_seconds, last_seen=seen)


@route("POST", "/v1/responses/{id}/cancel", Access.KEY)
async def cancel_response(context: RequestContext, request: Request) -> Response:
    """Stop a response."""
    row = await find(context, response_id := request.path_params["id"])
    await context.app.records.cancel(row.id)
    return Response(await body_of(context, response_id), media_type="application/json")


@route("DELETE", "/v1/responses/{id}", Access.KEY)
async def delete_response(context: RequestContext, request: Request) -> JSONResponse:
    """Delete a stored response."""
    row = await find(context, response_id := request.path_params["id"], to_remove=True)
    await context.app.records.delete(row.id)
    log_if_admin(request, "delete response", response_id)
    return JSONResponse({"id": response_id, "object": "response", "deleted": True})


async def _conversation(
    context: RequestContext, served: ServedModel, body: ResponseRequest
) -> tuple[Conversation, list[Item], Toolbox]:
    """With the items that are this turn's own."""
    given = [Item(role="user", content=body.input)] if isinstance(body.input, str) else body.input
    history, given = await with_history(context, body.previous_response_id, given)
    body.take_changes(items := history + given)
    toolbox = Toolbox(body.tools)
    conversation = Conversation(
        messages=messages_of(body.instructions, items, served.takes_images),
        tools=toolbox.for_chat(),
        tool_choice=chat_choice(body.tool_choice),
        parallel_tool_calls=body.parallel_tool_calls,
        reasoning_effort=body.reasoning.effort,
        chat_template_kwargs=body.chat_template_kwargs,
    )
    return conversation, given, toolbox


def _body(context: RequestContext, served: ServedModel, fields: dict[str, Any]) -> ResponseRequest:
    refuse_not_built(fields, NOT_BUILT)
    check_raw_fields(fields, served.disabled_options)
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
