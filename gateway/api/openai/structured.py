"""`response_format` and `structured_outputs`, as a grammar."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from gateway.api.body import MAX_DOCUMENT_BYTES, document
from shared.errors import invalid, unsupported
from shared.sampling import Grammar

MAX_SOURCE_CHARS = MAX_DOCUMENT_BYTES // 8  # of a regex or a grammar

_ANY_OBJECT = {"type": "object"}
_Source = Annotated[str, Meta(min_length=1, max_length=MAX_SOURCE_CHARS)]


class JsonSchema(Struct):
    schema: dict[str, Any] | None = None
    strict: bool | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StructuredOutputs(Struct):
    json: dict[str, Any] | str | None = None
    json_object: bool | None = None
    regex: _Source | None = None
    choice: Annotated[list[str], Meta(min_length=1)] | None = None
    grammar: _Source | None = None
    # Known to vLLM, and refused here.
    structural_tag: Any = None
    whitespace_pattern: Any = None
    disable_any_whitespace: Any = None
    disable_additional_properties: Any = None


def grammar_of(form: ResponseFormat | None, outputs: StructuredOutputs | None) -> Grammar | None:
    formatted = _of_format(form) if form else None
    structured = _of_outputs(outputs) if outputs else None
    if formatted and structured:
        raise invalid(
            "response_format", "Give `response_format` or `structured_outputs`, not both."
        )
    return formatted or structured


def _of_format(form: ResponseFormat) -> Grammar | None:
    field = "response_format"
    if form.type == "text":
        return None
    if form.type == "json_object":
        return _schema(field, _ANY_OBJECT)
    if form.json_schema is None or form.json_schema.schema is None:
        raise invalid(field, f"`{field}` of type json_schema needs `json_schema.schema`.")
    return _schema(field, form.json_schema.schema, lenient=form.json_schema.strict is False)


def _of_outputs(outputs: StructuredOutputs) -> Grammar | None:
    field = "structured_outputs"
    given = [
        name
        for name, value in msgspec.structs.asdict(outputs).items()
        if value not in (None, False)
    ]
    for name in given:
        if name not in ("json", "json_object", "regex", "choice", "grammar"):
            raise unsupported(field, f"`{field}.{name}` is not supported.")
    if len(given) > 1:
        raise invalid(field, f"`{field}` takes one constraint, and has {' and '.join(given)}.")
    if outputs.regex:
        return Grammar("regex", outputs.regex, field)
    if outputs.grammar:
        return Grammar("grammar", outputs.grammar, field)
    if outputs.choice:
        return Grammar("choice", document(field, outputs.choice), field)
    schema = _ANY_OBJECT if outputs.json_object else outputs.json
    if isinstance(schema, str):
        try:
            schema = msgspec.json.decode(schema, type=dict[str, Any])
        except (msgspec.DecodeError, RecursionError) as error:
            raise invalid(field, f"`{field}.json` is not a JSON object: {error}") from None
    return None if schema is None else _schema(field, schema)


def _schema(field: str, schema: dict[str, Any], lenient: bool = False) -> Grammar:
    return Grammar("json", document(field, schema), field, lenient)
