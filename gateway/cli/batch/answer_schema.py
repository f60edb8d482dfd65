"""Checks an answer against its JSON schema, and spreads it over typed columns."""

import copy
from collections.abc import Container
from typing import Any

import jsonschema
import msgspec
from referencing import Registry
from referencing.exceptions import Unresolvable

from gateway.cli.batch.results import RowError
from gateway.cli.batch.tables.table import Cells, Column
from gateway.config.spelling import mistyped
from shared.errors import StartError

MAX_DEPTH = 16
MAX_MESSAGE_CHARS = 300
_SCALARS = {str: "string", int: "integer", float: "number", bool: "boolean"}
_COMMON_KEYWORDS = ("type", "enum", "items", "properties", "required", "minimum", "maximum")
_CONSTRAINTS = {"type", "properties", "enum", "const", "$ref", "anyOf", "oneOf", "allOf"}


class AnswerSchema:
    def __init__(self, given: dict[str, Any]) -> None:
        """It may be wrapped, as in a request's `response_format`."""
        schema = given.get("json_schema", given)
        schema = schema.get("schema", schema) if isinstance(schema, dict) else schema
        if not isinstance(schema, dict) or not _CONSTRAINTS & schema.keys():
            raise StartError(
                "--schema must be a JSON Schema, such as "
                '{"type": "object", "properties": {"label": {"enum": ["yes", "no"]}}}'
            )
        kind = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
        try:
            kind.check_schema(schema)
        except jsonschema.SchemaError as error:
            raise StartError(f"--schema is not valid at {_described(error)}") from None
        self._validator = kind(schema, registry=Registry())  # with which it fetches nothing
        self.schema = copy.deepcopy(schema)  # as it is sent
        root = self._resolved(self.schema)
        properties = root.get("properties")
        _refuse_slips(root, kind.VALIDATORS)
        if properties and not root.keys() & {"allOf", "anyOf", "oneOf", "patternProperties"}:
            _ask_for_columns(root)
        self._is_spread = bool(properties)
        parts = properties or {"output": schema}
        self.columns = [Column(name, self._type_of(part)) for name, part in parts.items()]

    def cells(self, text: str) -> Cells:
        try:
            answer = msgspec.json.decode(text)
            if fault := jsonschema.exceptions.best_match(self._validator.iter_errors(answer)):
                raise _mismatch(f"The answer does not fit the schema at {_described(fault)}")
        except (msgspec.DecodeError, RecursionError, OverflowError) as error:
            raise _mismatch(f"The answer is not valid JSON: {error}") from None
        except Unresolvable as error:
            raise _mismatch(f"The schema refers to {error.ref}, which is not in it.") from None
        if not self._is_spread:
            answer = {"output": answer}
        elif not isinstance(answer, dict):
            raise _mismatch("The answer is not a JSON object.")
        return [_typed(answer.get(name), kind) for name, kind in self.columns]

    def _resolved(self, part: Any) -> dict[str, Any]:
        """Follows references within the schema, as pydantic and zod write them."""
        for _ in range(MAX_DEPTH):
            if not isinstance(part, dict):
                break
            if "type" in part or "properties" in part:
                return part
            if len(part.get("allOf", ())) == 1:
                part = part["allOf"][0]
            elif (reference := part.get("$ref", "")).startswith("#/"):
                part = self.schema
                for key in reference[2:].split("/"):
                    part = part.get(key) if isinstance(part, dict) else None
            else:
                return part
        return {}

    def _type_of(self, part: Any, depth: int = 0) -> str:
        types = self._types_in(part, depth) - {"null"}
        if types == {"integer", "number"}:
            return "number"
        return types.pop() if len(types) == 1 else "json"

    def _types_in(self, part: Any, depth: int) -> set[str]:
        part = self._resolved(part) if depth < MAX_DEPTH else {}
        if values := [part["const"]] if "const" in part else part.get("enum"):
            return {_SCALARS.get(type(value), "json") for value in values if value is not None}
        if "type" not in part and (choices := part.get("anyOf") or part.get("oneOf")):
            return {kind for choice in choices for kind in self._types_in(choice, depth + 1)}
        types = part.get("type", "json")
        types = {types} if isinstance(types, str) else set(types)
        if "array" in types and not depth > 1 and "prefixItems" not in part:
            item = self._type_of(part.get("items"), MAX_DEPTH - 2)
            if item in _SCALARS.values():
                types = (types - {"array"}) | {f"{item}[]"}
        return {"json" if kind in ("array", "object") else kind for kind in types}


def _refuse_slips(root: dict[str, Any], keywords: Container[str]) -> None:
    """A keyword that is mistyped is valid, and constrains nothing."""
    for part in (root, *root.get("properties", {}).values()):
        for name in part if isinstance(part, dict) else ():
            if name not in keywords and (meant := mistyped(name, _COMMON_KEYWORDS)):
                raise StartError(f"--schema has the keyword {name!r}. Did you mean {meant!r}?")


def _ask_for_columns(root: dict[str, Any]) -> None:
    """Left free, a model would write other keys, and the columns would stay empty."""
    root.setdefault("type", "object")
    root.setdefault("additionalProperties", False)
    for name in root.setdefault("required", list(root["properties"])):
        if name not in root["properties"]:
            raise StartError(f"--schema requires {name!r}, which is none of its `properties`")


def _typed(value: Any, kind: str) -> Any:
    if value is None or kind == "json":
        return value
    if kind.endswith("[]"):
        return [_typed(item, kind[:-2]) for item in value]
    if kind in ("integer", "number") and isinstance(value, int | float):
        if (kind == "integer" or isinstance(value, int)) and abs(value) >= 2**63:
            raise _mismatch("The answer has a whole number of more than 64 bits.")
        return int(value) if kind == "integer" else float(value)
    return value


def _described(error: jsonschema.ValidationError | jsonschema.SchemaError) -> str:
    return f"{error.json_path}: {error.message}"[:MAX_MESSAGE_CHARS]


def _mismatch(message: str) -> RowError:
    return RowError("schema_mismatch", message)
