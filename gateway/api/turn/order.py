"""From a conversation to the one job that answers it."""

import contextlib
from collections.abc import Iterator
from typing import Literal, TypeVar

from msgspec.structs import replace

from gateway.api.caller import Caller
from gateway.api.openai.chat import add_chat_options
from gateway.api.openai.conversation import Conversation, chat_prompt
from gateway.api.openai.request import SamplingRequest
from gateway.api.openai.ruled_out import refuse_disabled
from gateway.api.options import logprob_count
from gateway.api.order import Order
from gateway.api.service import Service
from gateway.queue.generation import Generation
from shared.errors import RequestError

G = TypeVar("G", bound=Generation)


class TurnRequest(SamplingRequest, kw_only=True):
    n: Literal[1] = 1
    stream: bool = False

    @property
    def is_read_as_it_grows(self) -> bool:
        return self.stream


async def generation_for_turn(
    kind: type[G],
    caller: Caller,
    service: Service,
    model: str,
    request_id: str,
    body: TurnRequest,
    conversation: Conversation,
) -> G:
    disabled = service.settings.disabled_options
    if body.response_format and body.response_format.type != "text":
        refuse_disabled({"response_format": body.response_format}, disabled)
    prompt = await chat_prompt(conversation, service, model)
    # Agents ask for far more tokens than they expect, whatever the model's context.
    options = body.options() | {"stops_at_context": True}
    if prompt.tools:
        refuse_disabled({"tools": conversation.tools}, disabled)
    if (count := options.get("logprobs")) is not None:
        refuse_disabled({"logprobs": count}, disabled)
        logprob_count("top_logprobs", count, service.dispatcher.require_engine())
    add_chat_options(options, prompt, service, model)
    order = Order(caller, service, model, request_id, body, [prompt])
    sampling = order.sampling(options, disabled)
    return kind(
        service.dispatcher,
        order.claim,
        [prompt],
        sampling,
        jobs_per_prompt=1,
        streamed=body.is_read_as_it_grows,
    )


@contextlib.contextmanager
def fields_renamed(names: dict[str, str]) -> Iterator[None]:
    """The checks are a chat's, and name its fields. A refusal must name the client's."""
    try:
        yield
    except RequestError as error:
        message, param = error.failure.message, error.failure.param
        for name, own in names.items():
            message = message.replace(f"`{name}`", f"`{own}`")
        param = param and names.get(param, param)
        raise RequestError.of(replace(error.failure, message=message, param=param)) from None
