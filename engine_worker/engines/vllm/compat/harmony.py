"""Harmony, the chat format of gpt-oss: its prompts, its answers, and grammars inside them."""

import json
from typing import Any

from vllm.entrypoints.openai.parser import harmony_utils

from engine_worker.processing.grammars.compiler import nested
from engine_worker.processing.grammars.schemas import enforceable
from engine_worker.processing.parsing.parser import Parsed, Parser
from engine_worker.processing.thinking import ReasoningFormat
from shared.calls import grammars_of_arguments
from shared.errors import unsupported
from shared.prompts import ChatPrompt, ToolUse
from shared.sampling import Grammar, Sampling
from shared.stops import StopChecker

TOOL_PARSER, REASONING_PARSER = "openai", "openai_gptoss"
# After the first closing the model may call a tool. If it reasons again, it is made to answer.
REASONING = ReasoningFormat(
    "<|channel|>analysis<|message|>",
    ends=("<|end|>",),
    closings=("<|end|><|start|>assistant", "<|end|><|start|>assistant<|channel|>final<|message|>"),
)
_NEAREST_EFFORT = {"minimal": "low", "xhigh": "high", "max": "high"}

# The model may reason first. What the client asked for is the content of the final message.
# Without <|constrain|>, Harmony would take "json" for the name of a tool.
_ANSWER = r"""
final: <|channel|> "final" (" " <|constrain|> "json")? <|message|> @inner
analysis: <|channel|> "analysis" <|message|> /(.|\n)*/ <|end|> <|start|> "assistant"
"""


def is_harmony(model_config: Any) -> bool:
    return bool(model_config.hf_config.model_type == "gpt_oss")


def render(chat: ChatPrompt, messages: list[dict[str, Any]], tools: list[Any] | None) -> list[int]:
    if chat.continue_final_message:
        field = "continue_final_message"
        raise unsupported(field, f"`{field}` is not supported in this model's format, Harmony.")
    instructions, messages = harmony_utils.extract_instructions_from_messages(messages)
    effort = json.loads(chat.template_kwargs).get("reasoning_effort")
    effort = _NEAREST_EFFORT.get(str(effort), effort)
    if effort is not None and effort not in list(harmony_utils.REASONING_EFFORT):
        field = "reasoning_effort"
        raise unsupported(field, f"For this model, `{field}` is low, medium or high.")
    preamble = harmony_utils.build_harmony_preamble(
        instructions=instructions,
        tools=tools,
        reasoning_effort=effort,
        with_custom_tools=tools is not None,
    )
    conversation = [*preamble, *harmony_utils.parse_chat_inputs_to_harmony_messages(messages)]
    ids: list[int] = harmony_utils.render_for_completion(conversation)
    return ids if chat.add_generation_prompt else ids[: -len(_encode("<|start|>assistant"))]


def in_final_message(grammar: Grammar, tools: ToolUse | None) -> Grammar:
    """With `tools`, the model may call one of them instead."""
    if not tools:
        return nested(grammar, f"start: analysis? final{_ANSWER}")
    calls, arguments = _calls(tools)
    return nested(grammar, f"start: analysis? (final | {calls}){_ANSWER}", **arguments)


def forced_call(tools: ToolUse) -> Grammar:
    """A call ends the answer, so there is only one."""
    calls, arguments = _calls(tools)
    first = next(iter(arguments.values()))
    return nested(first, f"start: analysis? ({calls}){_ANSWER}", **arguments)


def _calls(tools: ToolUse) -> tuple[str, dict[str, Grammar]]:
    """In Lark, and the grammars that it names."""
    calls, arguments = [], {}
    for number, (name, schema) in enumerate(grammars_of_arguments(tools).items()):
        to, channel = json.dumps(f" to=functions.{name}"), '<|channel|> "commentary"'
        header = f'({channel} {to} | {to} {channel}) " "? (<|constrain|>? "json")?'
        calls.append(f"{header} <|message|> @tool{number}")
        arguments[f"tool{number}"] = enforceable(schema)
    return " | ".join(calls), arguments


class HarmonyStream:
    """Corrects two things in vLLM's streaming parser, which reads tokens and not text.

    It runs one message into the next, where the whole answer has a line break. And it never sees
    that the worker has cut a stop string from the text.
    """

    def __init__(self, parser: Parser, sampling: Sampling) -> None:
        self._parser = parser
        self._stops = StopChecker(sampling, max_tokens=0)  # only for its stop strings
        [self._message_token] = _encode("<|message|>")
        self._field = ""  # the one that the current message has written to
        self._written: set[str] = set()

    def push(self, text: str, token: int, last: bool) -> Parsed:
        parsed = self._parser.push(text, token, last)
        self._stops.check_token(None)
        for field in ("reasoning", "content"):
            if piece := getattr(parsed, field):
                piece = self._stops.check_text(piece)
                separator = "\n" if field in self._written and field != self._field else ""
                setattr(parsed, field, separator + piece)
                self._written.add(field)
                self._field = field
        if last or token == self._message_token:
            if self._field:
                setattr(parsed, self._field, getattr(parsed, self._field) + self._stops.flush())
            self._field = ""
        return parsed


def _encode(text: str) -> list[int]:
    return list(harmony_utils.get_encoding().encode(text, allowed_special="all"))
