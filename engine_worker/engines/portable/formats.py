"""The portable engine reads Hermes calls and <think> blocks. This says how they suit a model."""

import contextlib

from msgspec.structs import replace

from engine_worker import log
from engine_worker.processing.parsing.hermes import HermesCalls
from engine_worker.processing.parsing.samples import CALLS, Answer, Samples
from engine_worker.processing.parsing.think import ThinkParser
from shared.sampling import Sampling
from shared.settings import NO_PARSER, ParserSettings


def check_formats(samples: Samples, parsers: ParserSettings) -> bool:
    """Logs the parsers. True if the model's own calls are Hermes calls, and are read as such."""
    tools, fits = parsers.tool_call_parser, False
    if not tools:
        fits = _writes_hermes(samples)
        doubt = (
            "its chat template writes calls in another way, which may need the vllm engine"
            if samples.shows_tools
            else "its chat template does not show tools, so the model will not know of them"
        )
        tools = "hermes" if fits else f"hermes ({doubt})"
    reasoning = NO_PARSER if parsers.reasoning_parser == NO_PARSER else "<think> blocks"
    log.info("Tool parser: %s. Reasoning parser: %s", tools, reasoning)
    return fits or parsers.tool_call_parser == "hermes"


def _writes_hermes(samples: Samples) -> bool:
    request = replace(samples.request(has_tools=True), sampling=Sampling(skip_special_tokens=False))
    with contextlib.suppress(ValueError):  # the arguments that it found are not JSON
        read = samples.read(request, ThinkParser(False, HermesCalls()), samples.call_ids)
        return read == Answer(calls=CALLS)
    return False
