"""POST /v1/messages and /v1/messages/count_tokens."""

from typing import Any, Literal

from starlette.requests import Request
from starlette.responses import JSONResponse

from gateway.api.anthropic.encoder import PING, MessageEncoder
from gateway.api.anthropic.prompt import MessagesPrompt, OutputFormat, conversation_of
from gateway.api.body import convert, read_fields, take
from gateway.api.caller import Caller
from gateway.api.openai.conversation import chat_prompt
from gateway.api.openai.request import Phrases
from gateway.api.openai.ruled_out import refuse_ruled_out
from gateway.api.openai.structured import JsonSchema, ResponseFormat
from gateway.api.reply import EventStream, Reply
from gateway.api.tokenizer import ask_tokenizer
from gateway.api.turn.order import TurnRequest, fields_renamed, generation_for_turn
from gateway.queue.generation import Generation
from shared.errors import unsupported
from shared.wire import Tokenize

_OWN_NAMES = {"response_format": "output_config.format", "image_url": "image"}
_ON_THEIR_SERVERS = ("container", "mcp_servers")


class MessagesRequest(TurnRequest, kw_only=True):
    stop_sequences: Phrases = []
    output_format: OutputFormat | None = None  # the earlier name of `output_config.format`
    service_tier: Literal["auto", "standard_only", "flex"] | None = None  # type: ignore[assignment]
    metadata: dict[str, Any] | None = None  # it changes no answer


class _Generation(Generation):
    async def accepted(self) -> None:
        with fields_renamed(_OWN_NAMES):
            await super().accepted()


class _MessageStream(EventStream):
    filler = PING


async def create_message(caller: Caller, fields: dict[str, Any]) -> Reply:
    service, model = caller.resolve_for("completion", fields.pop("model", None), for_chat=True)
    refuse_ruled_out(fields, service.settings.disabled_options)
    for name in filter(fields.get, _ON_THEIR_SERVERS):
        raise unsupported(name, f"`{name}` is not supported.")
    if fields.get("thread", {"type": "create"}) != {"type": "create"}:
        raise unsupported("thread", "A `thread` cannot be continued here: send all of `messages`.")
    prompt, body = take(fields, MessagesPrompt), convert(fields, MessagesRequest)
    body.stop = body.stop_sequences or body.stop
    if form := prompt.output_config.format or body.output_format:
        body.response_format = ResponseFormat("json_schema", JsonSchema(form.schema, strict=True))
    request_id = body.request_id or caller.request_id
    with fields_renamed(_OWN_NAMES):
        conversation = conversation_of(prompt, service.takes_images)
        generation = await generation_for_turn(
            _Generation, caller, service, model, request_id, body, conversation
        )
    encoder = MessageEncoder(generation, request_id, model, prompt.thinking, body.stop_sequences)
    if body.stream:
        return _MessageStream(generation, encoder, caller.keep_alive_seconds)
    return Reply(generation, encoder)


async def count_tokens(caller: Caller, request: Request) -> JSONResponse:
    fields = await read_fields(request)
    service, model = caller.resolve_for("completion", fields.get("model"), for_chat=True)
    with fields_renamed(_OWN_NAMES):
        conversation = conversation_of(take(fields, MessagesPrompt), service.takes_images)
        prompt = await chat_prompt(conversation, service, model)
        answer = await ask_tokenizer(caller, service, Tokenize(prompt, with_names=False))
    return JSONResponse({"input_tokens": len(answer.ids)})
