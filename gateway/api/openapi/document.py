"""Builds the OpenAPI document for the routes that this server has."""

import functools
import re
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from gateway.api.anthropic.errors import AnthropicErrorBody
from gateway.api.caller import Caller
from gateway.api.errors import Error
from gateway.api.gate import PUBLIC_PATHS
from gateway.api.generating import GENERATING_ROUTES
from gateway.api.openapi.operations import FORM, JSON, OPERATIONS, Operation, Parts
from gateway.api.refusal import speaks_anthropic
from gateway.version import VERSION

Json = dict[str, Any]

_REFERENCE = "#/components/schemas/{name}"
_TEXT = {"type": "string"}
_KEYS = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "x-api-key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}


class ErrorBody(msgspec.Struct):
    error: Error


async def describe(
    routes: tuple[tuple[str, str], ...], caller: Caller, request: Request
) -> Response:
    return Response(_document(routes, not caller.keyring.is_empty), media_type=JSON)


@functools.cache
def _document(routes: tuple[tuple[str, str], ...], has_keys: bool) -> bytes:
    structs = [s for o in OPERATIONS.values() for s in (*o.body, *o.other_body, *o.query)]
    structs += [ErrorBody, AnthropicErrorBody]
    _, schemas = msgspec.json.schema_components(structs, ref_template=_REFERENCE)
    paths: dict[str, Json] = {}
    for method, route in routes:
        path = route.replace(":path}", "}")
        entry = _entry(method, path, OPERATIONS[f"{method} {path}"], schemas)
        if has_keys and path not in PUBLIC_PATHS:
            entry["security"] = [{name: []} for name in _KEYS]
        paths.setdefault(path, {})[method.lower()] = entry
    return msgspec.json.encode(
        {
            "openapi": "3.1.0",
            "info": {"title": "Headrace", "version": VERSION},
            "servers": [{"url": "."}],
            "paths": paths,
            "components": {"schemas": schemas, "securitySchemes": _KEYS},
        }
    )


def _entry(method: str, path: str, operation: Operation, schemas: Json) -> Json:
    error = AnthropicErrorBody if speaks_anthropic(path) else ErrorBody
    content = {
        kind: {"schema": {"type": "object"} if kind == JSON else _TEXT} for kind in operation.gives
    }
    entry: Json = {
        "summary": operation.summary,
        "operationId": method.lower() + re.sub(r"\W", "_", re.sub("[{}]", "", path)),
        "parameters": _parameters(path, operation, schemas),
        "responses": {
            "200": {"description": "The result", "content": content},
            "default": {
                "description": "An error",
                "content": {JSON: {"schema": _joined((error,))}},
            },
        },
    }
    if operation.body:
        schema = _joined(operation.body)
        if operation.other_body:
            schema = {"anyOf": [schema, _joined(operation.other_body)]}
        if operation.takes == FORM:
            file = {**_TEXT, "contentMediaType": "application/jsonl"}
            schema = {**schema, "properties": {"file": file}, "required": ["file"]}
        entry["requestBody"] = {"required": True, "content": {operation.takes: {"schema": schema}}}
    return entry


def _parameters(path: str, operation: Operation, schemas: Json) -> list[Json]:
    parameters: list[Json] = [
        {"name": name, "in": "path", "required": True, "schema": _TEXT}
        for name in re.findall(r"{(\w+)}", path)
    ]
    for part in operation.query:
        schema = schemas[part.__name__]
        parameters += [
            {"name": name, "in": "query", "required": name in schema["required"], "schema": value}
            for name, value in schema["properties"].items()
        ]
    if path in GENERATING_ROUTES:
        headers = ("Idempotency-Key", "Last-Event-ID")
        parameters += [{"name": name, "in": "header", "schema": _TEXT} for name in headers]
    return parameters


def _joined(parts: Parts) -> Json:
    references = [{"$ref": _REFERENCE.format(name=part.__name__)} for part in parts]
    return {"allOf": references} if len(references) > 1 else references[0]
