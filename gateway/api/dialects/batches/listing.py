"""What the routes for files and for batches share: pages, and times to keep a file."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from starlette.requests import Request
from starlette.responses import Response

from gateway.api.core.body import convert, json_response
from gateway.storage.schema import KEPT_SECONDS
from gateway.storage.store import Page
from shared.errors import invalid

MAX_SECONDS = 365 * 86_400


class ExpiresAfter(Struct):
    seconds: Annotated[int, Meta(ge=1, le=MAX_SECONDS)] = KEPT_SECONDS
    anchor: Literal["created_at"] = "created_at"


class Paging(Struct):
    after: str | None = None
    limit: Annotated[int, Meta(ge=1)] | None = None
    order: Literal["asc", "desc"] = "desc"


def page_of(request: Request, default_limit: int, max_limit: int) -> Page:
    names = Paging.__struct_fields__
    paging = convert({n: v for n in names if (v := request.query_params.get(n))}, Paging)
    if (limit := paging.limit or default_limit) > max_limit:
        raise invalid("limit", f"`limit` may be at most {max_limit}.")
    return Page(paging.after, limit, paging.order == "asc")


def list_response(found: list[dict[str, Any]], page: Page) -> Response:
    data = found[: page.limit]
    first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
    ends = {"first_id": first, "last_id": last, "has_more": len(found) > page.limit}
    return json_response({"object": "list", "data": data, **ends})
