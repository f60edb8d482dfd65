"""vLLM's grammars for calls in a model's own format, where they can hold every argument."""

import json
from collections.abc import Iterator
from typing import Any

import xgrammar
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.v1.structured_output.backend_xgrammar import has_xgrammar_unsupported_json_features

from engine_worker.engines.vllm.compat.argument_types import are_all_typed
from engine_worker.processing.grammars.schemas import enforceable
from shared.calls import grammars_of_arguments
from shared.prompts import ToolUse
from shared.sampling import Grammar

MAX_WHITESPACE = 4  # in a row, or a model could fill its whole budget with it


def native_grammar(parser: Any, tools: ToolUse) -> Grammar | None:
    functions = [
        {"name": name, "parameters": json.loads(enforceable(schema).source), "strict": True}
        for name, schema in grammars_of_arguments(tools).items()
    ]
    named = {"type": "function", "function": {"name": tools.name}}
    request = ChatCompletionRequest(
        messages=[],
        tools=[{"type": "function", "function": function} for function in functions],
        tool_choice=named if tools.name else tools.mode,
        parallel_tool_calls=tools.parallel and not tools.name,
    )
    grammar = grammar_in(parser.adjust_request(request), "tools")
    if grammar and grammar.kind == "structural_tag":
        return _checked_tag(json.loads(grammar.source), tools.is_forced)
    return grammar if grammar and grammar.kind == "grammar" else None  # JSON is no model's own


def grammar_in(request: Any, field: str) -> Grammar | None:
    """The one that a parser has put into a request."""
    for kind in ("structural_tag", "json", "grammar", "regex"):
        if source := getattr(request.structured_outputs, kind, None):
            return Grammar(kind, source if isinstance(source, str) else json.dumps(source), field)
    return None


def _checked_tag(tag: dict[str, Any], is_forced: bool) -> Grammar | None:
    for part in list(_objects(tag)):
        if part.get("type") == "json_schema" and "json_schema" in part:
            schema = part["json_schema"]
            # xgrammar matches a pattern against a JSON string's escapes, and not its value.
            has_pattern = any(isinstance(node.get("pattern"), str) for node in _objects(schema))
            if (has_pattern and part["style"] == "json") or _needs_llguidance(schema):
                return None
            if is_forced and part["style"] != "json" and not are_all_typed(schema):
                return None
            part["max_whitespace_cnt"] = MAX_WHITESPACE
    try:
        xgrammar.Grammar.from_structural_tag(source := json.dumps(tag))
    except (RuntimeError, ValueError):
        return None
    return Grammar("structural_tag", source, "tools")


def _needs_llguidance(schema: Any) -> bool:
    """xgrammar would let anything through for these."""
    has_all_of = any(isinstance(node.get("allOf"), list) for node in _objects(schema))
    return has_all_of or bool(has_xgrammar_unsupported_json_features(schema))


def _objects(node: Any) -> Iterator[dict[str, Any]]:
    if isinstance(node, dict):
        yield node
        node = list(node.values())
    for child in node if isinstance(node, list) else ():
        yield from _objects(child)
