"""POST /v1/messages and /v1/messages/count_tokens."""

from typing import Any, ClassVar, Literal

from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import JSONResponse

from gateway.api.core.body import convert, read_fields, take
from gateway.api.core.chat.turn import TurnRequest, count_prompt_tokens, validate_turn
from gateway.api.core.context import RequestContext
from gateway.api.core.options import check_raw_fields
from gateway.api.core.reply import EventStream, Reply
from gateway.api.core.route import JSON_OR_EVENTS, Access, Model, inference_route, route
from gateway.api.core.sampling import Phrases
from gateway.api.core.structured import JsonSchema, ResponseFormat
from gateway.api.dialects.anthropic.context_editing import ContextEditing, apply_edits
from gateway.api.dialects.anthropic.encoder import ERRORS, PING, MessageEncoder
from gateway.api.dialects.anthropic.prompt import MessagesPrompt, OutputFormat, conversation_of
from gateway.requests.generation import Generation
from shared.errors import unsupported

_ON_THEIR_SERVERS = ("container", "mcp_servers")


class MessagesRequest(TurnRequest, kw_only=True):
    own_names: ClassVar = {"response_format": "output_config.format"}

    stop_sequences: Phrases = []
    output_format: OutputFormat | None = None  # the earlier name of `output_config.format`
    service_tier: Literal["auto", "standard_only", "flex"] | None = None  # type: ignore[assignment]
    metadata: dict[str, Any] | None = None  # it changes no answer


class _MessageStream(EventStream):
    filler = PING


@inference_route(
    "/v1/messages",
    Access.KEY,
    body=(MessagesPrompt, ContextEditing, MessagesRequest),
    gives=JSON_OR_EVENTS,
    errors=ERRORS,
)
async def create_message(context: RequestContext, fields: dict[str, Any]) -> Reply:
    """Answer in Anthropic's dialect."""
    served, model = context.take_model(fields, for_chat=True)
    check_raw_fields(fields, served.disabled_options)
    for name in filter(fields.get, _ON_THEIR_SERVERS):
        raise unsupported(name, f"`{name}` is not supported.")
    if fields.get("thread", {"type": "create"}) != {"type": "create"}:
        raise unsupported("thread", "A `thread` cannot be continued here: send all of `messages`.")
    prompt, editing = take(fields, MessagesPrompt), take(fields, ContextEditing)
    body = convert(fields, MessagesRequest)
    takes_budget = "thinking_token_budget" in served.dispatcher.require_engine().options
    if prompt.thinking.is_on and takes_budget and body.thinking_token_budget is None:
        body.thinking_token_budget = prompt.thinking.budget_tokens
    prompt, applied = await _edited(context, prompt, editing)
    body.stop = body.stop_sequences or body.stop
    if form := prompt.output_config.format or body.output_format:
        body.response_format = ResponseFormat("json_schema", JsonSchema(form.schema, strict=True))
    request_id = body.request_id or context.request_id
    conversation = conversation_of(prompt, served.takes_images)
    request = await validate_turn(context, served, model, request_id, body, conversation)
    generation = Generation(request)
    encoder = MessageEncoder(
        generation, request_id, model, prompt.thinking, body.stop_sequences, applied
    )
    if body.stream:
        return _MessageStream(generation, encoder, context.keep_alive_seconds)
    return Reply(generation, encoder)


@route(
    "POST",
    "/v1/messages/count_tokens",
    Access.KEY,
    body=(Model, MessagesPrompt, ContextEditing),
    errors=ERRORS,
)
async def count_tokens(context: RequestContext, request: Request) -> JSONResponse:
    """Count a prompt's tokens."""
    fields = await read_fields(request)
    context.take_model(fields, for_chat=True)
    prompt = take(fields, MessagesPrompt)
    prompt, applied = await _edited(context, prompt, take(fields, ContextEditing))
    counts: dict[str, Any] = {"input_tokens": await _count(context, prompt, is_whole_request=True)}
    if applied:
        tokens = counts["input_tokens"] + sum(edit["cleared_input_tokens"] for edit in applied)
        counts["context_management"] = {"original_input_tokens": tokens}
    return JSONResponse(counts)


async def _edited(
    context: RequestContext, prompt: MessagesPrompt, editing: ContextEditing
) -> tuple[MessagesPrompt, list[dict[str, Any]] | None]:
    """With the edits that were applied, if any were asked for."""
    if not (edits := editing.context_management.edits):
        return prompt, None
    assert context.model
    messages, applied = await apply_edits(
        edits,
        prompt.messages,
        lambda messages: _count(context, replace(prompt, messages=messages)),
        context.model[0].dispatcher.require_engine().max_model_len,
    )
    return replace(prompt, messages=messages), applied


async def _count(
    context: RequestContext, prompt: MessagesPrompt, is_whole_request: bool = False
) -> int:
    assert context.model
    conversation = conversation_of(prompt, context.model[0].takes_images)
    return await count_prompt_tokens(context, conversation, is_whole_request=is_whole_request)
