"""POST /tokenize, POST /detokenize and GET /tokenizer_info. They never wait for the engine."""

import asyncio
from typing import Annotated, Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from gateway.api.body import convert, read_fields
from gateway.api.caller import Caller
from gateway.api.openai.conversation import Conversation, chat_prompt
from gateway.api.openai.request import Int32
from gateway.api.openai.ruled_out import refuse_ruled_out
from gateway.api.service import Service
from gateway.queue.events import Answered, Event, Failed
from gateway.queue.job import Job, Source
from shared.errors import RequestError
from shared.prompts import Prompt, TextPrompt
from shared.wire import Answer, Detokenize, Question, Tokenize

MAX_TOKENS = 2_000_000


class TokenizeText(msgspec.Struct):
    prompt: str
    model: str | None = None
    add_special_tokens: bool = True
    return_token_strs: bool = False


class TokenizeChat(Conversation, kw_only=True):
    model: str | None = None
    return_token_strs: bool = False


class DetokenizeRequest(msgspec.Struct):
    tokens: Annotated[list[Int32], msgspec.Meta(max_length=MAX_TOKENS)]
    model: str | None = None


async def tokenize(caller: Caller, request: Request) -> Response:
    fields = await read_fields(request)
    refuse_ruled_out(fields, disabled=frozenset())
    service, model = caller.resolve(fields.get("model"), for_chat="messages" in fields)
    body: TokenizeText | TokenizeChat
    prompt: Prompt
    if "messages" in fields:
        body = convert(fields, TokenizeChat)
        prompt = await chat_prompt(body, service, model)
    else:
        body = convert(fields, TokenizeText)
        prompt = TextPrompt(body.prompt, body.add_special_tokens)
    context = service.dispatcher.require_engine().max_model_len
    answer = await ask_tokenizer(caller, service, Tokenize(prompt, body.return_token_strs))
    ids = answer.ids
    return _json(count=len(ids), max_model_len=context, tokens=ids, token_strs=answer.names)


async def detokenize(caller: Caller, request: Request) -> Response:
    body = convert(await read_fields(request), DetokenizeRequest)
    service, _ = caller.resolve(body.model)
    engine = service.dispatcher.require_engine()
    for token in (min(body.tokens, default=0), max(body.tokens, default=0)):
        engine.check_token_id("tokens", token)
    return _json(prompt=(await ask_tokenizer(caller, service, Detokenize(body.tokens))).text)


async def tokenizer_info(caller: Caller, request: Request) -> Response:
    service, _ = caller.resolve(request.query_params.get("model"))
    info = service.dispatcher.require_engine().tokenizer_info
    template = service.settings.chat.template or info.get("chat_template")
    return _json(**{**info, "chat_template": template})


async def ask_tokenizer(caller: Caller, service: Service, question: Question) -> Answer:
    events: asyncio.Queue[Event] = asyncio.Queue()
    source = Source(claim := caller.claim(), question, prepare_only=True)
    service.dispatcher.admit(claim, 1, source.guessed_tokens)
    try:
        service.dispatcher.submit([Job(source, events.put_nowait)])
        event = await events.get()
    finally:
        claim.tenant.close_request()
    if isinstance(event, Failed):
        raise RequestError.of(event.failure)
    assert isinstance(event, Answered)
    return event.answer


def _json(**fields: Any) -> Response:
    return Response(msgspec.json.encode(fields), media_type="application/json")
