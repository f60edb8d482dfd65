"""What the pooling routes share: their inputs, their jobs and the envelope of their replies."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

from msgspec import Struct
from msgspec.json import encode
from msgspec.structs import replace

from gateway.api.core.body import take
from gateway.api.core.builder import GenerationBuilder
from gateway.api.core.chat.conversation import Conversation, chat_prompt
from gateway.api.core.options import check_raw_fields
from gateway.api.core.reply import Reply
from gateway.api.core.sampling import Phrase, Prompts, QueuedRequest, listed_prompts
from gateway.models.served_model import ServedModel
from gateway.requests.generation import Generation, TokenUsage
from gateway.scheduler.events import Delta
from shared.errors import invalid
from shared.prompts import Prompt
from shared.sampling import OPTIONS, Pooling

MAX_INPUTS = 2048  # OpenAI's

# From each prompt's vector, as float32, to the fields of the reply that are the route's own.
Present = Callable[[list[bytes]], dict[str, Any]]


class PoolingRequest(QueuedRequest, kw_only=True):
    truncation_side: Literal["left", "right"] | None = "right"
    use_activation: bool | None = None
    prompt_name: Phrase | None = None


class Inputs(Struct):
    input: Prompts
    add_special_tokens: bool | None = None


async def take_inputs(fields: dict[str, Any], served: ServedModel, model: str) -> list[Prompt]:
    """Text, ids or a chat, or a list of one of those."""
    check_raw_fields(fields, disabled=frozenset())
    if "messages" in fields and "input" in fields:
        raise invalid("input", "Give `input` or `messages`, not both.")
    if chats := _chats_in(fields.get("messages") or fields.get("input")):
        if len(chats) > MAX_INPUTS:
            raise invalid("messages", f"`messages` may list at most {MAX_INPUTS} items.")
        fields.pop("input", None)
        fields.setdefault("add_generation_prompt", False)
        bodies = [take({**fields, "messages": chat}, Conversation) for chat in chats]
        for name in Conversation.__struct_fields__:
            fields.pop(name, None)
        return [await chat_prompt(body, served, model) for body in bodies]
    body = take(fields, Inputs)
    return listed_prompts("input", body.input, body.add_special_tokens, MAX_INPUTS)


def pooled(
    builder: GenerationBuilder, pooling: Pooling, present: Present, names: Sequence[str] = ()
) -> Reply:
    """`names` say where the request has each prompt, unless they are one list."""
    encoder = PoolingEncoder(builder, pooling, present)
    encoder.generation.prompt_names = names
    return Reply(encoder.generation, encoder)


def _chats_in(value: Any) -> list[Any]:
    first = value[0] if isinstance(value, list) and value else None
    if isinstance(first, list) and first and isinstance(first[0], dict):
        return list(value)
    return [value] if isinstance(first, dict) else []


class PoolingEncoder:
    def __init__(self, builder: GenerationBuilder, pooling: Pooling, present: Present) -> None:
        assert isinstance(builder.body, PoolingRequest)
        pooling = replace(pooling, prompt_name=builder.body.prompt_name)
        request = builder.validate({**builder.body.options(), "pooling": pooling}, OPTIONS)
        self.generation = Generation(request)
        self._header = {
            "id": builder.request_id,
            "created": request.queue_context.created_at,
            "model": builder.model,
        }
        self._present = present
        self._cached_tokens = 0

    def whole(self, deltas: list[Delta]) -> bytes:
        self._cached_tokens = sum(delta.output.cached_tokens for delta in deltas)
        own = self._present([delta.output.vector or b"" for delta in deltas])
        tokens = self.generation.prompt_tokens
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return encode({**self._header, **own, "usage": usage})

    def usage(self) -> TokenUsage:
        return TokenUsage(self.generation.prompt_tokens, self._cached_tokens, 0)
