"""For a dialect that answers a conversation with one message, as Responses and Messages do."""

from typing import Literal

from gateway.api.core.builder import GenerationBuilder
from gateway.api.core.chat.conversation import Conversation, add_chat_options, chat_prompt
from gateway.api.core.context import RequestContext
from gateway.api.core.options import logprob_count, refuse_disabled
from gateway.api.core.sampling import SamplingRequest
from gateway.models.served_model import ServedModel
from gateway.requests.generation import ValidRequest
from gateway.requests.tokenizer import ask_tokenizer, ask_within_request
from gateway.scheduler.job import guess_tokens
from shared.wire import Tokenize


class TurnRequest(SamplingRequest, kw_only=True):
    n: Literal[1] = 1
    stream: bool = False


async def validate_turn(
    context: RequestContext,
    served: ServedModel,
    model: str,
    request_id: str,
    body: TurnRequest,
    conversation: Conversation,
) -> ValidRequest:
    disabled = served.disabled_options
    prompt = await chat_prompt(conversation, served, model, body.name_of("messages"))
    # Agents ask for far more tokens than they expect, whatever the model's context.
    options = body.options() | {"stops_at_context": True}
    if prompt.tools:
        refuse_disabled({"tools": conversation.tools}, disabled)
    if (count := options.get("logprobs")) is not None:
        refuse_disabled({"logprobs": count}, disabled, body.name_of)
        logprob_count("top_logprobs", count, served.dispatcher.require_engine())
    add_chat_options(options, prompt, served, model)
    builder = GenerationBuilder(context, served, model, request_id, body, [prompt])
    return builder.validate(options)


async def count_prompt_tokens(
    context: RequestContext,
    conversation: Conversation,
    field: str = "messages",
    is_whole_request: bool = True,
) -> int:
    """For the model that the context has taken."""
    assert context.model
    served, model = context.model
    query = Tokenize(await chat_prompt(conversation, served, model, field), with_names=False)
    dispatcher, queue_context = served.dispatcher, context.queue_context()
    if is_whole_request:
        return len((await ask_tokenizer(dispatcher, queue_context, query)).ids)
    if not context.is_repeat:  # one that has been accepted must not be refused now
        dispatcher.require_room(queue_context, 1, guess_tokens(query))
    return len((await ask_within_request(dispatcher, queue_context, query)).ids)
