"""/admin/keys."""

from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from gateway.api.core.admin_log import log_admin_action
from gateway.api.core.body import json_response, read_object
from gateway.api.core.context import RequestContext
from gateway.api.core.route import Access, route
from gateway.api.ops.slices import in_slices
from gateway.keys.changes import KeyChange, NewKey, Rotation, read_name
from gateway.keys.keyring import Key
from gateway.keys.listing import describe, describe_stored
from gateway.keys.schema import StoredKey
from gateway.keys.store import no_such_key
from gateway.telemetry.usage import UsageCounter


@route("GET", "/admin/keys", Access.ADMIN)
async def list_keys(context: RequestContext, request: Request) -> Response:
    """List the API keys."""
    by_name, counter, listed = context.app.keyring.by_name, context.app.ledger.counter, []
    async for keys in in_slices([by_name[name] for name in sorted(by_name)]):
        listed += [msgspec.Raw(msgspec.json.encode(_described(key, counter))) for key in keys]
    return json_response({"object": "list", "data": listed})


@route("GET", "/admin/keys/{name}", Access.ADMIN)
async def retrieve_key(context: RequestContext, request: Request) -> Response:
    """Describe an API key."""
    by_name, name = context.app.keyring.by_name, request.path_params["name"]
    if (key := by_name.get(name) or by_name.get(read_name(name))) is None:
        raise no_such_key(name)
    return json_response(_described(key, context.app.ledger.counter))


@route("POST", "/admin/keys", Access.ADMIN, body=(NewKey,))
async def add_key(context: RequestContext, request: Request) -> Response:
    """Add an API key, and give its secret."""
    fields = await read_object(request)
    key, secret = await context.app.keys.change(lambda store: store.add(fields))
    settings = {name: value for name, value in fields.items() if name != "name"}
    log_admin_action(request, "add key", key.name, settings)
    return _with_secret(context, key, secret)


@route("PATCH", "/admin/keys/{name}", Access.ADMIN, body=(KeyChange,))
async def change_key(context: RequestContext, request: Request) -> Response:
    """Change an API key's settings."""
    name, fields = request.path_params["name"], await read_object(request)
    key = await context.app.keys.change(lambda store: store.change(name, fields))
    log_admin_action(request, "change key", key.name, fields)
    return json_response(describe_stored(key, context.app.ledger.counter.spent))


@route("POST", "/admin/keys/{name}/rotate", Access.ADMIN, body=(Rotation,))
async def rotate_key(context: RequestContext, request: Request) -> Response:
    """Give an API key a new secret."""
    name, fields = request.path_params["name"], await read_object(request)
    key, secret = await context.app.keys.change(lambda store: store.rotate(name, fields))
    log_admin_action(request, "rotate key", key.name, fields)
    return _with_secret(context, key, secret)


@route("DELETE", "/admin/keys/{name}", Access.ADMIN)
async def revoke_key(context: RequestContext, request: Request) -> Response:
    """Revoke an API key, and end its requests and batches."""
    key = await context.app.keys.change(lambda store: store.revoke(request.path_params["name"]))
    log_admin_action(request, "revoke key", key.name)
    await context.app.batches.cancel_revoked()
    return json_response({"object": "key", "name": key.name, "deleted": True})


def _described(key: Key, counter: UsageCounter) -> dict[str, Any]:
    return describe(key.name, key.owner, key.settings, key.stored, counter.spent)


def _with_secret(context: RequestContext, key: StoredKey, secret: str) -> Response:
    described = describe_stored(key, context.app.ledger.counter.spent)
    response = json_response(described | {"key": secret})
    response.headers["cache-control"] = "no-store"
    return response
