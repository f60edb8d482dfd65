"""Has a worker tokenize or detokenize. That never waits for the engine."""

import asyncio

from gateway.scheduler.dispatcher import Dispatcher
from gateway.scheduler.events import Answered, Event, Failed
from gateway.scheduler.job import Job, PromptSource
from gateway.scheduler.tenant import QueueContext
from shared.errors import RequestError
from shared.wire import TokenizerQuery, TokenizerResult


async def ask_tokenizer(
    dispatcher: Dispatcher, queue_context: QueueContext, query: TokenizerQuery
) -> TokenizerResult:
    events: asyncio.Queue[Event] = asyncio.Queue()
    source = PromptSource(queue_context, query, prepare_only=True)
    dispatcher.admit(queue_context, 1, source.guessed_tokens)
    try:
        dispatcher.submit([Job(source, events.put_nowait)])
        event = await events.get()
    finally:
        queue_context.tenant.close_request()
    if isinstance(event, Failed):
        raise RequestError.of(event.failure)
    assert isinstance(event, Answered)
    return event.answer
