"""POST /v1/completions."""

from functools import cached_property
from typing import Any

from gateway.api.core import logprobs
from gateway.api.core.body import convert
from gateway.api.core.builder import GenerationBuilder
from gateway.api.core.context import RequestContext
from gateway.api.core.options import check_raw_fields, logprob_count
from gateway.api.core.reply import EventStream, Reply
from gateway.api.core.route import JSON_OR_EVENTS, Access, inference_route
from gateway.api.core.sampling import DEFAULT_MAX_TOKENS, CountOrAll, Prompts, listed_prompts
from gateway.api.dialects.openai.encoder import ChoiceEncoder, Json
from gateway.api.dialects.openai.request import (
    GenerationRequest,
    generation_for,
    sampling_options,
)
from shared.capabilities import Capabilities
from shared.outputs import Output


class CompletionRequest(GenerationRequest, kw_only=True):
    prompt: Prompts
    add_special_tokens: bool = True
    echo: bool = False
    logprobs: CountOrAll | None = None


@inference_route("/v1/completions", Access.KEY, body=(CompletionRequest,), gives=JSON_OR_EVENTS)
async def create_completion(context: RequestContext, fields: dict[str, Any]) -> Reply:
    """Continue a text."""
    served, model = context.take_model(fields)
    check_raw_fields(fields, served.disabled_options)
    body = convert(fields, CompletionRequest)
    request_id = f"cmpl-{body.request_id or context.request_id}"
    prompts = listed_prompts("prompt", body.prompt, body.add_special_tokens, served.max_sequences)
    options = _options(body, served.dispatcher.require_engine())
    builder = GenerationBuilder(context, served, model, request_id, body, prompts)
    generation = generation_for(builder, body, options)
    encoder = CompletionEncoder(generation, body, served.config.requests, request_id, model)
    if body.stream:
        return EventStream(generation, encoder, context.keep_alive_seconds)
    return Reply(generation, encoder)


def _options(body: CompletionRequest, engine: Capabilities) -> dict[str, Any]:
    options = {"max_tokens": max(DEFAULT_MAX_TOKENS, body.min_tokens or 0)} | sampling_options(
        body, engine
    )
    if body.logprobs is not None:
        asked = len(body.logprob_token_ids or ()) or body.logprobs
        options["logprobs"] = body.logprobs = logprob_count("logprobs", asked, engine)
    if body.echo:
        options["echo"] = True
        if body.logprobs is not None:
            options["prompt_logprobs"] = max(body.logprobs, body.prompt_logprobs or 0)
    return options


class CompletionEncoder(ChoiceEncoder):
    whole_object = chunk_object = "text_completion"
    _body: CompletionRequest

    def content(self, index: int, output: Output, is_first: bool) -> Json:
        body, content = self._body, dict[str, Any](text=output.text)
        positions = output.logprobs or []
        if is_first:
            prepared, prompt_positions = (
                self._generation.prepared_for(index),
                output.prompt_logprobs or [],
            )
            if body.echo:
                content["text"] = prepared.echo + output.text
                positions = prompt_positions + positions
            if body.prompt_logprobs is not None:
                content["prompt_logprobs"] = logprobs.for_prompt(
                    prompt_positions, body.prompt_logprobs
                )
            if body.return_token_ids:
                content["prompt_token_ids"] = prepared.prompt_ids
        if body.logprobs is not None:
            offset = self._offsets[index]
            content["logprobs"] = logprobs.for_completion(
                positions, body.logprobs, offset, self._token_name
            )
            self._offsets[index] += sum(place.text_length for place in positions)
        return content

    @cached_property
    def _offsets(self) -> list[int]:
        """For each choice, where its next token's text starts."""
        return [0] * self._generation.choice_count
