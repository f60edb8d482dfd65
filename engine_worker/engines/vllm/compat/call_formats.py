"""What vLLM's parsers know of how calls and reasoning are written."""

import json
from collections.abc import Iterator
from typing import Any

from vllm.parser.engine.adapters import ParserEngineReasoningAdapter, ParserEngineToolAdapter
from vllm.parser.engine.parser_engine_config import ParserState

from engine_worker.engines.vllm.compat.checks import require
from engine_worker.processing.thinking import ReasoningFormat
from shared.sampling import Grammar

_OPENING_ATTRIBUTES = ("tool_calls_start_token", "tool_call_start_token", "bot_token")


def call_markers(parser: Any) -> set[str]:
    """What begins a call for vLLM's state-machine parsers. The others lose no text to a marker."""
    parts = parser.reasoning_parser, parser.tool_parser
    return {marker for part in parts for marker in _markers_of_calls(part, ParserState.CONTENT)}


def reasoning_markers(reasoning_parser: Any) -> ReasoningFormat | None:
    """For some parsers, the start of a call also ends the reasoning."""
    start, end = reasoning_parser.reasoning_start_str, reasoning_parser.reasoning_end_str
    calls = _markers_of_calls(reasoning_parser, ParserState.REASONING)
    return ReasoningFormat(start, (end, *calls), (end,)) if start and end else None


def _markers_of_calls(part: Any, in_state: Any) -> Iterator[str]:
    if isinstance(part, ParserEngineReasoningAdapter | ParserEngineToolAdapter):
        require(part, "_parser_engine")
        machine = part._parser_engine.parser_engine_config
        for (state, name), step in machine.transitions.items():
            if state is in_state and step.next_state.name.startswith("TOOL"):
                spelled = machine.terminals.get(name, ())
                yield from [spelled] if isinstance(spelled, str) else spelled


def call_openings(tool_parser: Any, markers: set[str], tool_names: list[str]) -> set[str]:
    """Every way in which an answer of calls can begin. Empty if the parser gives no sign."""
    openings = markers | {getattr(tool_parser, name, "") for name in _OPENING_ATTRIBUTES}
    # These two formats have no marker of their own.
    if tool_parser.structural_tag_model == "llama":
        openings |= {f'{{"name": {json.dumps(name)}' for name in tool_names}
    elif "pythonic" in type(tool_parser).__name__.lower():
        openings |= {"<|python_start|>", *(f"[{name}(" for name in tool_names)}
    return {opening for opening in openings if opening and isinstance(opening, str)}


def tag_for_content_or_calls(content: Grammar, tool_parser: Any, request: Any) -> Grammar | None:
    """In xgrammar's form, which also holds strict tools to their schemas."""
    required = request.model_copy(update={"tool_choice": "required"})
    if content.kind == "structural_tag" or not (calls := tool_parser.get_structural_tag(required)):
        return None
    either = {"type": "or", "elements": [calls.model_dump()["format"], _format(content)]}
    source = json.dumps({"type": "structural_tag", "format": either})
    return Grammar("structural_tag", source, content.field)


def _format(grammar: Grammar) -> dict[str, Any]:
    if grammar.kind == "json":
        return {"type": "json_schema", "json_schema": json.loads(grammar.source)}
    if grammar.kind == "choice":
        choices = [{"type": "const_string", "value": text} for text in json.loads(grammar.source)]
        return {"type": "or", "elements": choices}
    return {
        "type": grammar.kind,
        "pattern" if grammar.kind == "regex" else "grammar": grammar.source,
    }
