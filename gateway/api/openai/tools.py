"""`tools` and `tool_choice`: what the template shows, and the grammar that forces a call."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from gateway.api.body import document
from shared.errors import invalid
from shared.prompts import ToolUse
from shared.sampling import Grammar

MAX_TOOLS = 512

_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}

ToolName = Annotated[str, Meta(min_length=1, max_length=256)]


class Function(Struct, omit_defaults=True):
    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Struct, kw_only=True):
    type: Literal["function"] | None = None
    function: Function

    def __post_init__(self) -> None:
        self.type = "function"


class AllowedTools(Struct):
    mode: Literal["auto", "required"]
    tools: list[Tool]


class ToolChoice(Struct):
    type: Literal["function", "allowed_tools"] | None = None
    function: Function | None = None
    allowed_tools: AllowedTools | None = None


Tools = Annotated[list[Tool], Meta(max_length=MAX_TOOLS)]
Choice = Literal["none", "auto", "required"] | ToolChoice


def tool_use(tools: list[Tool], choice: Choice, parallel: bool) -> ToolUse | None:
    name = None
    mode: Literal["none", "auto", "required", "named"]
    if not isinstance(choice, ToolChoice):
        mode = choice
    elif choice.allowed_tools:
        mode = choice.allowed_tools.mode
        tools = [_find(tools, tool.function.name) for tool in choice.allowed_tools.tools]
    elif choice.function:
        mode, name = "named", _find(tools, choice.function.name).function.name
    else:
        raise invalid("tool_choice", "`tool_choice` names no function.")
    if not tools:
        if mode == "required":
            raise invalid("tool_choice", '`tool_choice` is "required", but there are no `tools`.')
        return None
    return ToolUse(document("tools", msgspec.to_builtins(tools)), mode, name, parallel)


def forcing_grammar(use: ToolUse) -> Grammar | None:
    """For a named tool its arguments, and for "required" a list of calls."""
    if use.mode not in ("named", "required"):
        return None
    tools = msgspec.json.decode(use.definitions, type=list[Tool])
    if use.name:
        tools = [_find(tools, use.name)]
    functions = [tool.function for tool in tools]
    schema = _arguments(functions[0]) if use.name else _calls(functions, use.parallel)
    lenient = not any(function.strict for function in functions)
    return Grammar("json", msgspec.json.encode(schema).decode(), "tools", lenient)


def _find(tools: list[Tool], name: str) -> Tool:
    for tool in tools:
        if tool.function.name == name:
            return tool
    raise invalid("tool_choice", f"`tool_choice` names {name!r}, which is not in `tools`.")


def _arguments(function: Function) -> dict[str, Any]:
    parameters = function.parameters or _NO_PARAMETERS
    if parameters.get("type", "object") != "object":
        raise invalid(
            "tools", f"In `tools`, the parameters of {function.name!r} are not an object."
        )
    # Without its `$id`, the schema's references stay within the document that it is put in.
    schema = {"type": "object"} | {key: parameters[key] for key in parameters if key != "$id"}
    # A model that may invent further arguments often does not stop.
    return {"additionalProperties": False, **schema} if _lists_all(schema) else schema


def _lists_all(schema: dict[str, Any]) -> bool:
    """Whether `properties` names every property that the schema speaks of."""
    listed, required = schema.get("properties"), schema.get("required", [])
    return (
        isinstance(listed, dict)
        and isinstance(required, list)
        and all(str(name) in listed for name in required)
        and not schema.keys() & {"allOf", "anyOf", "oneOf", "$ref", "minProperties"}
    )


def _calls(functions: list[Function], parallel: bool) -> dict[str, Any]:
    homes = {f"tool{number}": function for number, function in enumerate(functions)}
    calls = [
        {
            "type": "object",
            "properties": {
                "name": {"const": function.name},
                "arguments": {"$ref": f"#/$defs/{home}"},
            },
            "required": ["name", "arguments"],
            "additionalProperties": False,
        }
        for home, function in homes.items()
    ]
    return {
        "type": "array",
        "items": {"anyOf": calls},
        "minItems": 1,
        **({} if parallel else {"maxItems": 1}),
        "$defs": {home: _moved(_arguments(f), f"#/$defs/{home}") for home, f in homes.items()},
    }


def _moved(schema: Any, home: str) -> Any:
    """A schema's references start from its own root, which is now at `home`."""
    if isinstance(schema, list):
        return [_moved(item, home) for item in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: _moved(value, home) for key, value in schema.items()}
    if isinstance(reference := moved.get("$ref"), str) and reference.partition("/")[0] == "#":
        moved["$ref"] = home + reference[1:]
    return moved
