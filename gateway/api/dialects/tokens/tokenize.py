"""POST /tokenize, POST /detokenize and GET /tokenizer_info. They never wait for the engine."""

from typing import Annotated

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from gateway.api.core.body import convert, json_response, read_fields
from gateway.api.core.chat.conversation import Conversation, chat_prompt
from gateway.api.core.context import RequestContext
from gateway.api.core.model_wait import until_model_is_known
from gateway.api.core.options import check_raw_fields
from gateway.api.core.route import Access, Model, route
from gateway.api.core.sampling import Int32
from gateway.requests.tokenizer import ask_tokenizer
from shared.prompts import Prompt, TextPrompt
from shared.wire import Detokenize, Tokenize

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


@route("POST", "/tokenize", Access.KEY, body=(TokenizeText,), other_body=(TokenizeChat,))
async def tokenize(context: RequestContext, request: Request) -> Response:
    """Tokenize a text or a chat."""
    fields = await read_fields(request)
    check_raw_fields(fields, disabled=frozenset())
    served, model = context.resolve(fields.get("model"), for_chat="messages" in fields)
    body: TokenizeText | TokenizeChat
    prompt: Prompt
    if "messages" in fields:
        body = convert(fields, TokenizeChat)
        prompt = await chat_prompt(body, served, model)
    else:
        body = convert(fields, TokenizeText)
        prompt = TextPrompt(body.prompt, body.add_special_tokens)
    limit = served.dispatcher.require_engine().max_model_len
    answer = await ask_tokenizer(
        served.dispatcher, context.queue_context(), Tokenize(prompt, body.return_token_strs)
    )
    ids = answer.ids
    return json_response(
        {"count": len(ids), "max_model_len": limit, "tokens": ids, "token_strs": answer.names}
    )


@route("POST", "/detokenize", Access.KEY, body=(DetokenizeRequest,))
async def detokenize(context: RequestContext, request: Request) -> Response:
    """Turn token ids into text."""
    body = convert(await read_fields(request), DetokenizeRequest)
    served, _ = context.resolve(body.model)
    engine = served.dispatcher.require_engine()
    for token in (min(body.tokens, default=0), max(body.tokens, default=0)):
        engine.check_token_id("tokens", token)
    answer = await ask_tokenizer(
        served.dispatcher, context.queue_context(), Detokenize(body.tokens)
    )
    return json_response({"prompt": answer.text})


@route("GET", "/tokenizer_info", Access.KEY, query=(Model,))
async def tokenizer_info(context: RequestContext, request: Request) -> Response:
    """Describe the tokenizer."""
    await until_model_is_known(request, {"model": (name := request.query_params.get("model"))})
    served, _ = context.resolve(name)
    info = served.dispatcher.require_engine().tokenizer_info
    template = served.config.chat.chat_template or info.get("chat_template")
    return json_response({**info, "chat_template": template})
