"""Has a worker tokenize or detokenize. That never waits for the engine."""

import asyncio

from gateway.scheduler.dispatcher import Dispatcher
from gateway.scheduler.events import Answered, Event, Failed
from gateway.scheduler.job import Job, PromptSource, guess_tokens
from gateway.scheduler.tenant import QueueContext
from shared.errors import RequestError
from shared.wire import TokenizerQuery, TokenizerResult


async def ask_tokenizer(
    dispatcher: Dispatcher, queue_context: QueueContext, query: TokenizerQuery
) -> TokenizerResult:
    """As a request of its own."""
    dispatcher.admit(queue_context, 1, guess_tokens(query))
    try:
        return await ask_within_request(dispatcher, queue_context, query)
    finally:
        queue_context.tenant.close_request()


async def ask_within_request(
    dispatcher: Dispatcher, queue_context: QueueContext, query: TokenizerQuery
) -> TokenizerResult:
    """For a request that is counted, and checked for room, by itself."""
    events: asyncio.Queue[Event] = asyncio.Queue()
    source = PromptSource(queue_context, query, prepare_only=True)
    dispatcher.submit([Job(source, events.put_nowait)])
    if isinstance(event := await events.get(), Failed):
        raise RequestError.of(event.failure)
    assert isinstance(event, Answered)
    return event.answer
