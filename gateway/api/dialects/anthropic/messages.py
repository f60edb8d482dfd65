"""POST /v1/messages and /v1/messages/count_tokens."""

from typing import Any, ClassVar, Literal

from starlette.requests import Request
from starlette.responses import JSONResponse

from gateway.api.core.body import convert, read_fields, take
from gateway.api.core.chat.conversation import chat_prompt
from gateway.api.core.chat.turn import TurnRequest, validate_turn
from gateway.api.core.context import RequestContext
from gateway.api.core.options import check_raw_fields
from gateway.api.core.reply import EventStream, Reply
from gateway.api.core.route import JSON_OR_EVENTS, Access, Model, inference_route, route
from gateway.api.core.sampling import Phrases
from gateway.api.core.structured import JsonSchema, ResponseFormat
from gateway.api.dialects.anthropic.encoder import ERRORS, PING, MessageEncoder
from gateway.api.dialects.anthropic.prompt import MessagesPrompt, OutputFormat, conversation_of
from gateway.requests.generation import Generation
from gateway.requests.tokenizer import ask_tokenizer
from shared.errors import unsupported
from shared.wire import Tokenize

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
    body=(MessagesPrompt, MessagesRequest),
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
    prompt, body = take(fields, MessagesPrompt), convert(fields, MessagesRequest)
    body.stop = body.stop_sequences or body.stop
    if form := prompt.output_config.format or body.output_format:
        body.response_format = ResponseFormat("json_schema", JsonSchema(form.schema, strict=True))
    request_id = body.request_id or context.request_id
    conversation = conversation_of(prompt, served.takes_images)
    request = await validate_turn(context, served, model, request_id, body, conversation)
    generation = Generation(request)
    encoder = MessageEncoder(generation, request_id, model, prompt.thinking, body.stop_sequences)
    if body.stream:
        return _MessageStream(generation, encoder, context.keep_alive_seconds)
    return Reply(generation, encoder)


@route("POST", "/v1/messages/count_tokens", Access.KEY, body=(Model, MessagesPrompt), errors=ERRORS)
async def count_tokens(context: RequestContext, request: Request) -> JSONResponse:
    """Count a prompt's tokens."""
    fields = await read_fields(request)
    served, model = context.take_model(fields, for_chat=True)
    conversation = conversation_of(take(fields, MessagesPrompt), served.takes_images)
    prompt = await chat_prompt(conversation, served, model)
    answer = await ask_tokenizer(
        served.dispatcher, context.queue_context(), Tokenize(prompt, with_names=False)
    )
    return JSONResponse({"input_tokens": len(answer.ids)})
