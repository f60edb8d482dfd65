"""Builds the OpenAPI document for the routes that this server has."""

import functools
import re
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from gateway import VERSION
from gateway.api.core.context import RequestContext
from gateway.api.core.route import FORM, JSON, Access, InferenceRoute, RouteSpec, Structs, route

Json = dict[str, Any]

_REFERENCE = "#/components/schemas/{name}"
_TEXT = {"type": "string"}
_KEYS = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "x-api-key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}


@route(
    "GET",
    "/openapi.json",
    Access.KEY,
    is_enabled=lambda config: not config.general.disable_fastapi_docs,
)
async def describe(context: RequestContext, request: Request) -> Response:
    """Give this document."""
    routes = tuple(spec for spec in context.app.routes if spec.summary)
    return Response(_document(routes, not context.app.keyring.is_open), media_type=JSON)


@functools.cache
def _document(routes: tuple[RouteSpec, ...], has_keys: bool) -> bytes:
    structs = [s for r in routes for s in (*r.body, *r.other_body, *r.query, r.errors.schema)]
    _, schemas = msgspec.json.schema_components(structs, ref_template=_REFERENCE)
    paths: dict[str, Json] = {}
    for spec in routes:
        path = spec.path.replace(":path}", "}")
        entry = _entry(path, spec, schemas)
        if has_keys and spec.access is not Access.PUBLIC:
            entry["security"] = [{name: []} for name in _KEYS]
        paths.setdefault(path, {})[spec.method.lower()] = entry
    return msgspec.json.encode(
        {
            "openapi": "3.1.0",
            "info": {"title": "Headrace", "version": VERSION},
            "servers": [{"url": "."}],
            "paths": paths,
            "components": {"schemas": schemas, "securitySchemes": _KEYS},
        }
    )


def _entry(path: str, spec: RouteSpec, schemas: Json) -> Json:
    content = {
        kind: {"schema": {"type": "object"} if kind == JSON else _TEXT} for kind in spec.gives
    }
    entry: Json = {
        "summary": spec.summary,
        "operationId": spec.method.lower() + re.sub(r"\W", "_", re.sub("[{}]", "", path)),
        "parameters": _parameters(path, spec, schemas),
        "responses": {
            "200": {"description": "The result", "content": content},
            "default": {
                "description": "An error",
                "content": {JSON: {"schema": _joined((spec.errors.schema,))}},
            },
        },
    }
    if spec.body:
        schema = _joined(spec.body)
        if spec.other_body:
            schema = {"anyOf": [schema, _joined(spec.other_body)]}
        if spec.takes == FORM:
            file = {**_TEXT, "contentMediaType": "application/jsonl"}
            schema = {**schema, "properties": {"file": file}, "required": ["file"]}
        entry["requestBody"] = {"required": True, "content": {spec.takes: {"schema": schema}}}
    return entry


def _parameters(path: str, spec: RouteSpec, schemas: Json) -> list[Json]:
    parameters: list[Json] = [
        {"name": name, "in": "path", "required": True, "schema": _TEXT}
        for name in re.findall(r"{(\w+)}", path)
    ]
    for part in spec.query:
        schema = schemas[part.__name__]
        parameters += [
            {"name": name, "in": "query", "required": name in schema["required"], "schema": value}
            for name, value in schema["properties"].items()
        ]
    if isinstance(spec, InferenceRoute):
        headers = ("Idempotency-Key", "Last-Event-ID")
        parameters += [{"name": name, "in": "header", "schema": _TEXT} for name in headers]
    return parameters


def _joined(parts: Structs) -> Json:
    references = [{"$ref": _REFERENCE.format(name=part.__name__)} for part in parts]
    return {"allOf": references} if len(references) > 1 else references[0]
