"""From a decoded request to the generation that answers it."""

from typing import Any

from gateway.api.caller import Caller
from gateway.api.openai.request import GenerationRequest
from gateway.api.options import field_of, logprob_count
from gateway.api.order import Order
from gateway.api.service import Service
from gateway.queue.beam_search import NOT_WITH_BEAMS, BeamSearch
from gateway.queue.best_of import BestOf
from gateway.queue.generation import Generation
from shared.capabilities import Capabilities
from shared.errors import invalid, unsupported
from shared.prompts import Prompt
from shared.sampling import NEUTRAL

MAX_SEQUENCES = 1024


def generation_for(
    caller: Caller,
    service: Service,
    model: str,
    request_id: str,
    body: GenerationRequest,
    prompts: list[Prompt],
    options: dict[str, Any],
) -> Generation:
    dispatcher = service.dispatcher
    engine = dispatcher.require_engine()
    width = body.best_of or body.n
    if width < body.n:
        raise invalid("best_of", "`best_of` is less than `n`.")
    if len(prompts) * width > MAX_SEQUENCES:
        field = "best_of" if body.best_of else "n"
        raise invalid(
            field, f"`{field}` times the number of prompts may be at most {MAX_SEQUENCES}."
        )
    if body.logprob_token_ids:
        if "logprobs" not in options or body.use_beam_search:
            message = "`logprob_token_ids` needs `logprobs`, and cannot go with `use_beam_search`."
            raise invalid("logprob_token_ids", message)
        options["logprobs"] = logprob_count(
            "logprob_token_ids", len(body.logprob_token_ids), engine
        )
    without_defaults = service.settings.disabled_options
    if body.use_beam_search:
        _check_beams(body, options, width, engine)
        without_defaults = without_defaults.union(NOT_WITH_BEAMS)
    elif body.length_penalty != 1:
        raise invalid("length_penalty", "`length_penalty` needs `use_beam_search`.")
    order = Order(caller, service, model, request_id, body, prompts, width)
    claim, sampling = order.claim, order.sampling(options, without_defaults)
    if body.use_beam_search:
        return BeamSearch(dispatcher, claim, prompts, sampling, body.n, width, body.length_penalty)
    if width > body.n:
        return BestOf(dispatcher, claim, prompts, sampling, body.n, width)
    generation = Generation(
        dispatcher, claim, prompts, sampling, jobs_per_prompt=body.n, streamed=body.stream
    )
    generation.tokens_per_read = body.stream_interval
    return generation


def options_of(body: GenerationRequest, engine: Capabilities) -> dict[str, Any]:
    if body.prompt_logprobs is not None:
        body.prompt_logprobs = logprob_count("prompt_logprobs", body.prompt_logprobs, engine)
    return body.options()


def _check_beams(
    body: GenerationRequest, options: dict[str, Any], width: int, engine: Capabilities
) -> None:
    for name in options.keys() & set(NOT_WITH_BEAMS):
        if options[name] != getattr(NEUTRAL, name) and (name, options[name]) != ("temperature", 0):
            field = field_of(name, options[name])
            raise unsupported(field, f"`{field}` cannot be used with `use_beam_search`.")
    if options.get("max_tokens") == 0:
        raise invalid("max_tokens", "`use_beam_search` needs a `max_tokens` of at least 1.")
    if 2 * width > engine.max_logprobs:
        field = "best_of" if body.best_of else "n"
        limit = engine.max_logprobs // 2
        raise invalid(field, f"With `use_beam_search`, `{field}` may be at most {limit}.")
