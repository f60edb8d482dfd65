"""POST /v1/completions."""

from functools import cached_property
from typing import Any

from gateway.api.body import convert
from gateway.api.caller import Caller
from gateway.api.openai import logprobs
from gateway.api.openai.encoder import ChoiceEncoder, Json
from gateway.api.openai.jobs import MAX_SEQUENCES, generation_for, options_of
from gateway.api.openai.request import CountOrAll, GenerationRequest, Prompts, listed_prompts
from gateway.api.openai.ruled_out import refuse_ruled_out
from gateway.api.options import logprob_count
from gateway.api.reply import EventStream, Reply
from shared.capabilities import Capabilities
from shared.outputs import Output

DEFAULT_MAX_TOKENS = 16  # OpenAI's


class CompletionRequest(GenerationRequest, kw_only=True):
    prompt: Prompts
    add_special_tokens: bool = True
    echo: bool = False
    logprobs: CountOrAll | None = None


async def create_completion(caller: Caller, fields: dict[str, Any]) -> Reply:
    service, model = caller.resolve_for("completion", fields.pop("model", None))
    refuse_ruled_out(fields, service.settings.disabled_options)
    body = convert(fields, CompletionRequest)
    request_id = f"cmpl-{body.request_id or caller.request_id}"
    prompts = listed_prompts("prompt", body.prompt, body.add_special_tokens, MAX_SEQUENCES)
    options = _options(body, service.dispatcher.require_engine())
    generation = generation_for(caller, service, model, request_id, body, prompts, options)
    encoder = CompletionEncoder(generation, body, service.settings, request_id, model)
    if body.stream:
        return EventStream(generation, encoder, caller.keep_alive_seconds)
    return Reply(generation, encoder)


def _options(body: CompletionRequest, engine: Capabilities) -> dict[str, Any]:
    options = {"max_tokens": max(DEFAULT_MAX_TOKENS, body.min_tokens or 0)} | options_of(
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
            plan, prompt_positions = self._generation.plan_of(index), output.prompt_logprobs or []
            if body.echo:
                content["text"] = plan.echo + output.text
                positions = prompt_positions + positions
            if body.prompt_logprobs is not None:
                content["prompt_logprobs"] = logprobs.for_prompt(
                    prompt_positions, body.prompt_logprobs
                )
            if body.return_token_ids:
                content["prompt_token_ids"] = plan.prompt_ids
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
