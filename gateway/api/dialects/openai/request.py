"""The fields that chats and completions share, and the generation that they ask for."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from gateway.api.core.builder import GenerationBuilder
from gateway.api.core.options import field_of, logprob_count
from gateway.api.core.sampling import Choices, CountOrAll, Int32, SamplingRequest
from gateway.requests.beam_search import NOT_WITH_BEAMS, BeamSearch
from gateway.requests.best_of import BestOf
from gateway.requests.generation import Generation
from shared.capabilities import Capabilities
from shared.errors import invalid, unsupported
from shared.sampling import NEUTRAL


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class GenerationRequest(SamplingRequest, kw_only=True):
    """A chat or a completion."""

    stream: bool = False
    stream_options: StreamOptions | None = None
    stream_interval: Annotated[int, Meta(ge=1, lt=2**31)] = 1
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool | None = None
    best_of: Choices | None = None
    use_beam_search: bool = False
    length_penalty: Annotated[float, Meta(ge=-10, le=10)] = 1.0
    prompt_logprobs: CountOrAll | None = None
    logprob_token_ids: Annotated[list[Int32], Meta(max_length=128)] | None = None


def generation_for(
    builder: GenerationBuilder, body: GenerationRequest, options: dict[str, Any]
) -> Generation:
    served, prompts = builder.served, builder.prompts
    engine = served.dispatcher.require_engine()
    width = builder.jobs_per_prompt = body.best_of or body.n
    if width < body.n:
        raise invalid("best_of", "`best_of` is less than `n`.")
    if len(prompts) * width > (most := served.max_sequences):
        field = "best_of" if body.best_of else "n"
        raise invalid(field, f"`{field}` times the number of prompts may be at most {most}.")
    if body.logprob_token_ids:
        if "logprobs" not in options or body.use_beam_search:
            message = "`logprob_token_ids` needs `logprobs`, and cannot go with `use_beam_search`."
            raise invalid("logprob_token_ids", message)
        options["logprobs"] = logprob_count(
            "logprob_token_ids", len(body.logprob_token_ids), engine
        )
    if body.use_beam_search:
        _check_beams(body, options, width, engine)
        request = builder.validate(options, frozenset(NOT_WITH_BEAMS))
        return BeamSearch(request, body.n, width, body.length_penalty)
    if body.length_penalty != 1:
        raise invalid("length_penalty", "`length_penalty` needs `use_beam_search`.")
    request = builder.validate(options)
    if width > body.n:
        return BestOf(request, body.n, width)
    generation = Generation(request, body.n)
    generation.tokens_per_read = body.stream_interval
    if served.weight_sync:
        generation.serve_trainer()
    return generation


def sampling_options(body: GenerationRequest, engine: Capabilities) -> dict[str, Any]:
    if body.prompt_logprobs is not None:
        body.prompt_logprobs = logprob_count("prompt_logprobs", body.prompt_logprobs, engine)
    return body.options()


def _check_beams(
    body: GenerationRequest, options: dict[str, Any], width: int, engine: Capabilities
) -> None:
    for name in options.keys() & set(NOT_WITH_BEAMS):
        if options[name] != getattr(NEUTRAL, name) and (name, options[name]) != ("temperature", 0):
            field = field_of(name, options[name], body)
            raise unsupported(field, f"`{field}` cannot be used with `use_beam_search`.")
    if options.get("max_tokens") == 0:
        raise invalid("max_tokens", "`use_beam_search` needs a `max_tokens` of at least 1.")
    if 2 * width > engine.max_logprobs:
        field = "best_of" if body.best_of else "n"
        limit = engine.max_logprobs // 2
        raise invalid(field, f"With `use_beam_search`, `{field}` may be at most {limit}.")
