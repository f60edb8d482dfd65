"""OpenAI's /v1/organization/usage routes."""

from typing import Any, get_args

from starlette.requests import Request
from starlette.responses import Response

from gateway.api.core.body import convert_exactly
from gateway.api.core.context import RequestContext
from gateway.api.core.route import JSON, Access, route
from gateway.telemetry.usage import Kind
from gateway.usage.report import Group, UsageQuery
from shared.errors import invalid

_LISTS = ("group_by", "api_key_ids", "models")


@route("GET", "/v1/organization/usage/completions", Access.KEY, query=(UsageQuery,))
async def completions_usage(context: RequestContext, request: Request) -> Response:
    """Report the usage of the routes that generate tokens."""
    return await _report("completions", context, request)


@route("GET", "/v1/organization/usage/embeddings", Access.KEY, query=(UsageQuery,))
async def embeddings_usage(context: RequestContext, request: Request) -> Response:
    """Report the usage of the routes that embed, classify and score."""
    return await _report("embeddings", context, request)


async def _report(kind: Kind, context: RequestContext, request: Request) -> Response:
    query, key = convert_exactly(_fields(request), UsageQuery), context.key
    page = await context.app.ledger.report(kind, query, key.owner, sees_all=key.is_admin)
    return Response(page, media_type=JSON)


def _fields(request: Request) -> dict[str, Any]:
    """OpenAI's clients write a list as `models[]=a&models[]=b`, and others without brackets."""
    fields: dict[str, Any] = {}
    for name, value in filter(all, request.query_params.multi_items()):
        if (name := name.removesuffix("[]")) in _LISTS:
            fields.setdefault(name, []).extend(value.split(",") if name == "group_by" else [value])
        else:
            fields[name] = value
    if not set(fields.get("group_by", ())) <= set(groups := get_args(Group)):
        raise invalid("group_by", f"`group_by` takes only {', '.join(groups)}.")
    return fields
