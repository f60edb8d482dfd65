"""GET /v1/responses/{id}/input_items."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct
from starlette.requests import Request
from starlette.responses import Response

from gateway.api.core.body import json_response, take
from gateway.api.core.context import RequestContext
from gateway.api.core.route import Access, route
from gateway.api.dialects.responses.items import Item
from gateway.api.dialects.responses.stored import conversation_of, find
from shared.errors import invalid


class ItemPaging(Struct):
    after: str | None = None
    limit: Annotated[int, Meta(ge=1, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"


@route("GET", "/v1/responses/{id}/input_items", Access.KEY, query=(ItemPaging,))
async def list_input_items(context: RequestContext, request: Request) -> Response:
    """List the conversation that a stored response answered."""
    query = take(dict(request.query_params), ItemPaging)
    row = await find(context, request.path_params["id"])
    parts = [items for turn in await conversation_of(context, row.id) for items in turn][:-1]
    items = [item for items in parts for item in items]
    listed = [(item.id or f"item_{row.id}_in{place}", item) for place, item in enumerate(items)]
    if query.order == "desc":
        listed.reverse()
    if query.after:
        # A client's own ids may repeat. Going on from the last always comes to an end.
        places = {name: place for place, (name, _) in enumerate(listed)}
        if query.after not in places:
            raise invalid("after", "`after` is not the id of one of this response's input items.")
        listed = listed[places[query.after] + 1 :]
    page = [_shown(name, item) for name, item in listed[: query.limit]]
    ends = {"first_id": page[0]["id"], "last_id": page[-1]["id"]} if page else _NO_ENDS
    return json_response(
        {"object": "list", "data": page, **ends, "has_more": len(listed) > len(page)}
    )


_NO_ENDS = {"first_id": None, "last_id": None}


def _shown(name: str, item: Item) -> dict[str, Any]:
    shown = {"type": "message", "status": "completed", **msgspec.to_builtins(item), "id": name}
    if isinstance(item.content, str):
        kind = "output_text" if item.role == "assistant" else "input_text"
        shown["content"] = [{"type": kind, "text": item.content}]
    for part in shown.get("content", ()):
        if part["type"] == "output_text":
            part["annotations"] = []
    return shown
