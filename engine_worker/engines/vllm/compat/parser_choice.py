"""Chooses the parsers that the operator has not named: those that read the model's samples back."""

import contextlib
import logging
from collections.abc import Callable, Iterable
from typing import Any

from msgspec.structs import replace
from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParserManager

from engine_worker import log
from engine_worker.engines.vllm.compat import harmony, mistral
from engine_worker.engines.vllm.compat.parsers import Parsers
from engine_worker.processing.parsing.samples import CALLS, TEXT, THOUGHT, Answer, Samples
from engine_worker.processing.parsing.think import prompt_tail
from engine_worker.processing.thinking import ReasoningFormat, marker_ids
from shared.sampling import Sampling
from shared.settings import NO_PARSER, ParserSettings
from shared.wire import PreparedRequest

# Several parsers can read one sample. These come first, as their formats have the most users.
_TOOL_PARSERS = (
    *("hermes", "qwen3_coder", "glm47", "gemma4", "mistral", "kimi_k2", "minimax_m2"),
    *("deepseek_v4", "deepseek_v32", "deepseek_v31", "deepseek_v3"),
    *("llama3_json", "llama4_pythonic"),
)
_REASONING_PARSERS = "qwen3", "deepseek_v3", "deepseek_r1"
# The reasoning parser that goes with a tool parser, where it has another name.
_PARTNERS = {
    "glm47": "glm45",
    "deepseek_v3": "deepseek_r1",
    "deepseek_v31": "deepseek_v3",
    "deepseek_v32": "deepseek_v3",
}
_FROM_METADATA = "hf"  # it follows the `response_template` of the checkpoint's tokenizer

Build = Callable[[str | None, str | None], Parsers]


def choose_parsers(
    settings: ParserSettings, config: Any, hf_tokenizer: Any, samples: Samples, build: Build
) -> Parsers:
    if settings.tool_parser_plugin:
        ToolParserManager.import_tool_parser(settings.tool_parser_plugin)
    tools = settings.tool_call_parser
    reasoning = settings.reasoning_parser or config.structured_outputs_config.reasoning_parser
    if harmony.is_harmony(config.model_config):
        # Without a reasoning parser, its answers would keep their channels' names.
        tools, reasoning = tools or harmony.TOOL_PARSER, harmony.REASONING_PARSER
    elif mistral.is_mistral(hf_tokenizer):
        # It fails with some versions of mistral-common, which must not cost a model its chats.
        request = samples.request(has_tools=True)
        own = _first([mistral.PARSER], lambda name: bool(build(name, None).adjust(request)))
        can_think = mistral.THINK in samples.tokenizer.special_tokens
        tools, reasoning = tools or own, reasoning or (own if can_think else None)
    else:
        logging.disable(logging.ERROR)  # parsers log what they cannot read
        try:
            tools = tools or _tool_parser(samples, build, reasoning)
            reasoning = reasoning or _reasoning_parser(samples, build, _named(tools))
        finally:
            logging.disable(logging.NOTSET)
    parsers = build(_named(tools), _named(reasoning))
    if not tools:
        parsers.why_no_calls = (
            "no parser reads the calls that its chat template writes: name one with "
            "--tool-call-parser"
            if samples.shows_tools
            else "its chat template does not show tools: give it one that does with --chat-template"
        )
    about_tools = tools or f"{NO_PARSER} ({parsers.why_no_calls})"
    log.info("Tool parser: %s. Reasoning parser: %s", about_tools, reasoning or NO_PARSER)
    return parsers


def _named(name: str | None) -> str | None:
    return None if name == NO_PARSER else name or None


def _first(names: Iterable[str], fits: Callable[[str], bool]) -> str | None:
    for name in dict.fromkeys(names):
        with contextlib.suppress(Exception):  # most refuse another family's tokenizer
            if fits(name):
                return name
    return None


def _tool_parser(samples: Samples, build: Build, reasoning: str | None) -> str | None:
    if not samples.call_ids:
        return None
    request = samples.request(has_tools=True)
    # A parser that only happens to read what is between the model's markers fails the second.
    requests = request, replace(request, sampling=Sampling(skip_special_tokens=False))

    def fits(name: str) -> bool:
        build(name, _named(reasoning))  # not every parser can go with one that is named
        parsers, called = build(name, None), Answer(calls=CALLS)
        return all(_read(samples, parsers, each, samples.call_ids) == called for each in requests)

    return _first([*_TOOL_PARSERS, _FROM_METADATA, *ToolParserManager.list_registered()], fits)


def _reasoning_parser(samples: Samples, build: Build, tools: str | None) -> str | None:
    requests = {thinks: samples.request(thinks) for thinks in (None, True, False)}
    tails = {thinks: prompt_tail(r.prompt_ids, samples.tokenizer) for thinks, r in requests.items()}
    names = []
    opens_block = any("think" in tail for tail in tails.values())
    if tools != _FROM_METADATA and (samples.after_thought or opens_block):
        partner = [_PARTNERS.get(tools, tools)] if tools else []
        names = [*partner, *_REASONING_PARSERS, *ReasoningParserManager.list_registered()]
    found = _first(
        names, lambda name: _reads_reasoning(samples, build(tools, name), requests, tails)
    )
    return found or _first([_FROM_METADATA], lambda name: bool(build(tools, name)))


def _reads_reasoning(
    samples: Samples,
    parsers: Parsers,
    requests: dict[bool | None, PreparedRequest],
    tails: dict[bool | None, str],
) -> bool:
    """Many parsers take all of an unmarked answer for reasoning, which would leave no content."""
    if not (form := parsers.reasoning_format(requests[True])):
        return False
    start, end = form.start, form.closings[0]
    is_known = any(tail.endswith((start, end)) for tail in tails.values())
    if not (is_known or samples.after_thought.lstrip().startswith(end)):
        return False
    text_ids = samples.tokenizer.encode(TEXT, False)
    for thinks, request in requests.items():
        is_open, is_closed = tails[thinks].endswith(start), tails[thinks].endswith(end)
        # A template that must close the block to prevent reasoning expects it otherwise.
        always_thinks = is_open or (tails[False].endswith(end) and not is_closed)
        cases = [] if always_thinks else [(text_ids, Answer(content=TEXT))]
        if always_thinks or not (is_closed or thinks is False):
            cases.append((_thought(samples, form, is_open) + text_ids, Answer(THOUGHT, TEXT)))
        if any(_read(samples, parsers, request, ids) != answer for ids, answer in cases):
            return False
    return True


def _thought(samples: Samples, form: ReasoningFormat, is_open: bool) -> list[int]:
    tokenizer = samples.tokenizer
    opening = [] if is_open else marker_ids(form.start, tokenizer)
    return opening + tokenizer.encode(THOUGHT, False) + marker_ids(form.closings[0], tokenizer)


def _read(samples: Samples, parsers: Parsers, request: PreparedRequest, ids: list[int]) -> Answer:
    parser = parsers.parser(request := parsers.adjust(request))
    assert parser
    return samples.read(request, parser, ids)
