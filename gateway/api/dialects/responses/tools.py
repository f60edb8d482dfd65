"""The API's kinds of tool, as the plain functions that a chat template knows."""

from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import Struct

from gateway.api.core.chat.tools import (
    MAX_TOOLS,
    AllowedTools,
    Choice,
    CustomFormat,
    CustomTool,
    Function,
    InputGrammar,
    Tool,
    ToolChoice,
    ToolName,
)
from shared.errors import invalid, unsupported

_CALLABLE = ("function", "custom")


class InputFormat(InputGrammar, kw_only=True):
    type: str


class ResponseTool(Struct, omit_defaults=True):
    """A function, a custom tool, or a namespace of those. Hosted tools are passed over."""

    type: str
    name: ToolName | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: InputFormat | None = None
    tools: "list[ResponseTool] | None" = None


class ResponseToolChoice(Struct, omit_defaults=True):
    type: str
    name: str | None = None
    namespace: str | None = None
    mode: Literal["auto", "required"] | None = None
    tools: "list[ResponseToolChoice] | None" = None


class ListedTool(Struct, omit_defaults=True):
    definition: ResponseTool | None = None
    reference: ResponseToolChoice | None = None


class ToolChanges(Struct, omit_defaults=True):
    replace: list[ListedTool] | None = None
    add: list[ListedTool] | None = None
    remove: list[ResponseToolChoice] | None = None

    def applied(self, tools: list[ResponseTool], known: list[ResponseTool]) -> list[ResponseTool]:
        """`known` has those that a reference may stand for."""
        by_name = {tool.name: tool for tool in known}
        removed = {choice.name for choice in self.remove or () if not choice.namespace}
        kept = [tool for tool in tools if self.replace is None and tool.name not in removed]
        for listed in (*(self.replace or ()), *(self.add or ())):
            if tool := listed.definition or by_name.get(listed.reference and listed.reference.name):
                kept.append(tool)
        return list(map(self._without_removed_members, kept))

    def _without_removed_members(self, tool: ResponseTool) -> ResponseTool:
        removed = {choice.name for choice in self.remove or () if choice.namespace == tool.name}
        members = tool.tools and [member for member in tool.tools if member.name not in removed]
        return msgspec.structs.replace(tool, tools=members)


class Callee(NamedTuple):
    name: str
    namespace: str | None = None
    is_custom: bool = False  # it takes free text, which the model gives as the argument `input`


def flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


class Toolbox:
    def __init__(self, tools: list[ResponseTool]) -> None:
        self.offered: list[ResponseTool] = []
        self.callees: dict[str, Callee] = {}  # by the name that the model sees
        self._tools: dict[str, Tool] = {}
        for tool in tools:
            is_namespace = tool.type == "namespace"
            for member in tool.tools or () if is_namespace else [tool]:
                if member.type in _CALLABLE:
                    self._add(member, tool.name if is_namespace else None)
            if is_namespace or tool.type in _CALLABLE:
                self.offered.append(tool)

    def for_chat(self) -> list[Tool]:
        return list(self._tools.values())

    def _add(self, tool: ResponseTool, namespace: str | None) -> None:
        if not tool.name:
            message = f"A {tool.type} tool in `tools` has no `name`, which goes beside its `type`."
            raise invalid("tools", message)
        name, is_custom = flat_name(namespace, tool.name), tool.type == "custom"
        self._tools[name] = (
            Tool(custom=CustomTool(name, tool.description, CustomFormat(grammar=tool.format)))
            if is_custom
            else Tool(function=Function(name, tool.description, tool.parameters, tool.strict))
        )
        self.callees[name] = Callee(tool.name, namespace, is_custom)
        if len(self.callees) > MAX_TOOLS:
            raise invalid("tools", f"`tools` may have at most {MAX_TOOLS} functions.")


def chat_choice(choice: Literal["none", "auto", "required"] | ResponseToolChoice) -> Choice:
    if not isinstance(choice, ResponseToolChoice):
        return choice
    if choice.type == "allowed_tools":
        allowed = [Tool(function=_named(t)) for t in choice.tools or () if t.type in _CALLABLE]
        return ToolChoice(allowed_tools=AllowedTools(choice.mode or "auto", allowed))
    if choice.type not in _CALLABLE:
        message = f"`tool_choice` asks for {choice.type[:80]!r}, and this server hosts no tools."
        raise unsupported("tool_choice", message)
    return ToolChoice(function=_named(choice))


def _named(choice: ResponseToolChoice) -> Function:
    return Function(flat_name(choice.namespace, choice.name or ""))
