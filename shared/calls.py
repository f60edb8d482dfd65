"""The JSON schemas that hold a model's calls to its tools."""

from typing import Any

import msgspec

from shared.errors import invalid
from shared.prompts import ToolUse
from shared.sampling import Grammar

_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}

Function = dict[str, Any]


def forcing_grammar(use: ToolUse) -> Grammar | None:
    """For a named tool its arguments, and for "required" a list of calls."""
    if use.mode == "named":
        return _of_arguments(_functions(use)[0])
    if use.mode != "required":
        return None
    call, loose_parts = _call(use)
    limit = {} if use.parallel else {"maxItems": 1}
    calls = {"type": "array", "$defs": call.pop("$defs"), "items": call, "minItems": 1, **limit}
    return _grammar(calls, loose_parts)


def call_grammar(use: ToolUse) -> Grammar:
    """For one call of any tool that may be called."""
    return _grammar(*_call(use))


def grammars_of_arguments(use: ToolUse) -> dict[str, Grammar]:
    """By each tool's name."""
    return {function["name"]: _of_arguments(function) for function in _functions(use)}


def _of_arguments(function: Function) -> Grammar:
    return _grammar(_arguments(function), () if function.get("strict") else ("",))


def _functions(use: ToolUse) -> list[Function]:
    """Those that may be called."""
    functions = [tool["function"] for tool in msgspec.json.decode(use.definitions)]
    patterns = dict(use.input_patterns)
    for function in functions:
        if pattern := patterns.get(function["name"]):
            text = {"type": "string", "pattern": pattern}
            function["parameters"] = {"properties": {"input": text}, "required": ["input"]}
            function["strict"] = True
    return [function for function in functions if use.name in (None, function["name"])]


def _grammar(schema: dict[str, Any], loose_parts: tuple[str, ...]) -> Grammar:
    return Grammar("json", msgspec.json.encode(schema).decode(), "tools", loose_parts)


def _call(use: ToolUse) -> tuple[dict[str, Any], tuple[str, ...]]:
    homes = {f"tool{number}": function for number, function in enumerate(_functions(use))}
    calls = [
        {
            "type": "object",
            "properties": {
                "name": {"const": function["name"]},
                "arguments": {"$ref": f"#/$defs/{home}"},
            },
            "required": ["name", "arguments"],
            "additionalProperties": False,
        }
        for home, function in homes.items()
    ]
    parts = {home: _moved(_arguments(f), f"#/$defs/{home}") for home, f in homes.items()}
    loose_parts = tuple(home for home, function in homes.items() if not function.get("strict"))
    return {"anyOf": calls, "$defs": parts}, loose_parts


def _arguments(function: Function) -> dict[str, Any]:
    parameters = function.get("parameters") or _NO_PARAMETERS
    kinds = parameters.get("type") or "object"
    if "object" not in str(kinds).lower():
        message = f"In `tools`, the parameters of {function['name']!r} are not an object."
        raise invalid("tools", message)
    # Without its `$id`, the schema's references stay within the document that it is put in.
    schema = {key: parameters[key] for key in parameters if key != "$id"} | {"type": "object"}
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
