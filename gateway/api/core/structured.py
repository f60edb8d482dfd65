"""`response_format` and `structured_outputs`, as a grammar."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from gateway.api.core.body import MAX_DOCUMENT_BYTES, document
from shared.errors import invalid
from shared.sampling import Grammar

MAX_SOURCE_CHARS = MAX_DOCUMENT_BYTES // 8  # of a regex or a grammar

_ANY_OBJECT = {"type": "object"}
_Source = Annotated[str, Meta(min_length=1, max_length=MAX_SOURCE_CHARS)]


class JsonSchema(Struct):
    schema: dict[str, Any] | None = None
    strict: bool | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: JsonSchema | None = None
    # A structural tag has the first, or in its older form the other two.
    format: dict[str, Any] | None = None
    structures: list[dict[str, Any]] | None = None
    triggers: list[str] | None = None


class StructuredOutputs(Struct):
    json: dict[str, Any] | str | None = None
    json_object: bool | None = None
    regex: _Source | None = None
    choice: Annotated[list[str], Meta(min_length=1)] | None = None
    grammar: _Source | None = None
    structural_tag: _Source | None = None
    whitespace_pattern: Annotated[str, Meta(max_length=256)] | None = None
    disable_any_whitespace: bool | None = None  # as it is anyway, without a pattern
    disable_additional_properties: bool | None = None


def grammar_of(
    form: ResponseFormat | None, outputs: StructuredOutputs | None, field: str
) -> Grammar | None:
    """`field` is where the request has `form`."""
    formatted = _of_format(form, field) if form else None
    structured = _of_outputs(outputs) if outputs else None
    if formatted and structured:
        raise invalid(field, f"Give `{field}` or `structured_outputs`, not both.")
    return formatted or structured


def _of_format(form: ResponseFormat, field: str) -> Grammar | None:
    if form.type == "text":
        return None
    if form.type == "json_object":
        return Grammar("json", document(field, _ANY_OBJECT), field)
    if form.type == "structural_tag":
        parts = msgspec.structs.asdict(form).items()
        tag = {name: part for name, part in parts if part is not None}
        return Grammar("structural_tag", document(field, tag), field)
    if form.json_schema is None:
        raise invalid(field, f"`{field}` of type json_schema needs `json_schema`.")
    schema = _ANY_OBJECT if form.json_schema.schema is None else form.json_schema.schema
    return Grammar("json", document(field, schema), field, () if form.json_schema.strict else ("",))


def _of_outputs(outputs: StructuredOutputs) -> Grammar | None:
    field = "structured_outputs"
    kinds = ("json", "json_object", "regex", "choice", "grammar", "structural_tag")
    given = [kind for kind in kinds if getattr(outputs, kind) not in (None, False)]
    if len(given) > 1:
        raise invalid(field, f"`{field}` takes one constraint, and has {' and '.join(given)}.")
    if outputs.regex:
        return Grammar("regex", outputs.regex, field)
    if outputs.grammar:
        return Grammar("grammar", outputs.grammar, field)
    if outputs.structural_tag:
        return Grammar("structural_tag", outputs.structural_tag, field)
    if outputs.choice:
        return Grammar("choice", document(field, outputs.choice), field)
    schema = _ANY_OBJECT if outputs.json_object else outputs.json
    if isinstance(schema, str):
        try:
            schema = msgspec.json.decode(schema, type=dict[str, Any])
        except (msgspec.DecodeError, RecursionError) as error:
            raise invalid(field, f"`{field}.json` is not a JSON object: {error}") from None
    if schema is None:
        return None
    return Grammar(
        "json",
        document(field, schema),
        field,
        closes_objects=bool(outputs.disable_additional_properties),
        whitespace=None if outputs.disable_any_whitespace else outputs.whitespace_pattern,
    )
