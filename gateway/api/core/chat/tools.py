"""`tools` and `tool_choice`, as the functions that a template shows."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from gateway.api.core.body import document
from gateway.api.core.chat.input_grammar import pattern_of
from shared.errors import invalid
from shared.prompts import ToolUse

MAX_TOOLS = 512
MAX_GRAMMAR_CHARS = 65_536  # of a request's custom tools. Later ones are shown, but not enforced.

ToolName = Annotated[str, Meta(min_length=1, max_length=256)]


class Function(Struct, omit_defaults=True):
    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class InputGrammar(Struct, omit_defaults=True):
    syntax: str | None = None
    definition: str | None = None


class CustomFormat(InputGrammar):
    """Chat completions put the grammar in `grammar`, and the Responses API beside it."""

    grammar: InputGrammar | None = None


class CustomTool(Struct):
    """It takes free text, which the model gives as the argument `input`."""

    name: ToolName
    description: str | None = None
    format: CustomFormat | None = None

    @property
    def grammar(self) -> InputGrammar | None:
        return self.format and (self.format.grammar or self.format)


class Tool(Struct, kw_only=True):
    type: Literal["function", "custom"] | None = None
    function: Function | None = None
    custom: CustomTool | None = None

    @property
    def as_function(self) -> Function:
        if custom := self.custom:
            return Function(custom.name, custom.description, _text_parameter(custom.grammar))
        if self.function is None:
            raise invalid("tools", "A tool in `tools` or `tool_choice` has no `function`.")
        return self.function


class AllowedTools(Struct):
    mode: Literal["auto", "required"]
    tools: list[Tool]


class ToolChoice(Tool, kw_only=True):
    type: Literal["function", "custom", "allowed_tools"] | None = None  # type: ignore[assignment]
    allowed_tools: AllowedTools | None = None


Tools = Annotated[list[Tool], Meta(max_length=MAX_TOOLS)]
Choice = Literal["none", "auto", "required"] | ToolChoice


def tool_use(tools: list[Tool], choice: Choice, parallel: bool) -> ToolUse | None:
    functions, name = [tool.as_function for tool in tools], None
    mode: Literal["none", "auto", "required", "named"]
    if not isinstance(choice, ToolChoice):
        mode = choice
    elif choice.allowed_tools:
        mode = choice.allowed_tools.mode
        functions = [_find(functions, tool) for tool in choice.allowed_tools.tools]
    elif choice.function or choice.custom:
        mode, name = "named", _find(functions, choice).name
    else:
        raise invalid("tool_choice", "`tool_choice` names no function.")
    if not functions:
        if mode == "required":
            raise invalid("tool_choice", '`tool_choice` is "required", but there are no `tools`.')
        return None
    listed = [{"type": "function", "function": msgspec.to_builtins(f)} for f in functions]
    definitions, offered = document("tools", listed), {function.name for function in functions}
    patterns = _input_patterns([t.custom for t in tools if t.custom and t.custom.name in offered])
    has_strict = bool(patterns) or any(function.strict for function in functions)
    return ToolUse(definitions, mode, name, parallel, has_strict, patterns)


def _input_patterns(tools: list[CustomTool]) -> tuple[tuple[str, str], ...]:
    patterns, room = [], MAX_GRAMMAR_CHARS
    for tool in tools:
        if (grammar := tool.grammar) and grammar.definition and room > 0:
            pattern = pattern_of(grammar.syntax, grammar.definition)
            patterns += [(tool.name, pattern)] if pattern else []
            room -= max(len(grammar.definition), len(pattern or ""))
    return tuple(patterns)


def _text_parameter(grammar: InputGrammar | None) -> dict[str, Any]:
    text = {"type": "string"}
    if grammar and grammar.definition:
        text["description"] = f"Text in this {grammar.syntax} grammar:\n{grammar.definition}"
    return {"type": "object", "properties": {"input": text}, "required": ["input"]}


class _FreeText(Struct):
    input: str


def free_text(arguments: str) -> str:
    """A custom tool's input. Arguments of another form go to it as they are, for it to refuse."""
    try:
        return msgspec.json.decode(arguments, type=_FreeText).input
    except (msgspec.DecodeError, RecursionError):
        return arguments


def _find(functions: list[Function], named: Tool) -> Function:
    name = named.as_function.name
    for function in functions:
        if function.name == name:
            return function
    raise invalid("tool_choice", f"`tool_choice` names {name!r}, which is not in `tools`.")
