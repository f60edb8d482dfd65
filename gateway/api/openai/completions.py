"""POST /v1/completions."""

from typing import Annotated, Any

from msgspec import Meta
from starlette.requests import Request

from gateway.api.body import convert, read_fields
from gateway.api.openai.encoder import ChoiceEncoder
from gateway.api.openai.request import (
    MAX_SEQUENCES,
    GenerationRequest,
    Int32,
    TokenCount,
    refuse_unbuilt,
)
from gateway.api.reply import Reply
from gateway.api.service import Service
from shared.errors import invalid
from shared.prompts import Prompt, TextPrompt, TokenPrompt


class CompletionRequest(GenerationRequest, kw_only=True):
    prompt: str | Annotated[list[Int32 | str | list[Int32]], Meta(min_length=1)]
    max_tokens: TokenCount | None = 16  # OpenAI's default


class CompletionEncoder(ChoiceEncoder):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def whole_choice(self, text: str) -> dict[str, Any]:
        return {"text": text}

    chunk_choice = whole_choice


async def create_completion(service: Service, request: Request) -> Reply:
    fields = await read_fields(request)
    refuse_unbuilt(fields, logprobs=())
    body = convert(fields, CompletionRequest)
    model = service.resolve(body.model)
    generation = body.generation(service, _prompts(body.prompt))
    return Reply(
        generation, CompletionEncoder(generation, model, body.include_usage), streamed=body.stream
    )


def _prompts(prompt: str | list[int | str | list[int]]) -> list[Prompt]:
    if isinstance(prompt, str):
        return [TextPrompt(prompt)]
    ids = [item for item in prompt if isinstance(item, int)]
    if len(ids) == len(prompt):
        return [TokenPrompt(ids)]
    if ids:
        raise invalid("prompt", "`prompt` mixes token ids with whole prompts.")
    if len(prompt) > MAX_SEQUENCES:
        raise invalid("prompt", f"`prompt` may list at most {MAX_SEQUENCES} prompts.")
    return [
        TokenPrompt(item) if isinstance(item, list) else TextPrompt(str(item)) for item in prompt
    ]
