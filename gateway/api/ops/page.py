"""Serves the page at /. Its files are public, and what it shows comes through the API."""

import functools
import hashlib
from functools import partial
from importlib.resources import files
from pathlib import PurePath

from starlette.requests import Request
from starlette.responses import Response

from gateway.api.core.context import RequestContext
from gateway.api.core.route import Access, route

_STATIC = files("gateway.api.ops") / "static"
_OWN = sorted(
    file.name for file in _STATIC.iterdir() if file.name.endswith((".js", ".css", ".svg"))
)

# From each path to its file in static/.
_FILES = {"/": "index.html"} | {f"/page/{name}": name for name in (*_OWN, "vendor/markdown-it.js")}

_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "connect")),
    "img-src 'self' data:",  # for those that the user attaches
    *(f"{directive} 'none'" for directive in ("base-uri", "form-action", "frame-ancestors")),
    # With these, the browser refuses to make HTML of any string.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_HEADERS = {
    "content-security-policy": "; ".join(_POLICY),
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}


async def page_file(name: str, context: RequestContext, request: Request) -> Response:
    content, tag = _read(name)
    headers = {**_HEADERS, "etag": tag}
    if request.headers.get("if-none-match") == tag:
        return Response(status_code=304, headers=headers)
    return Response(content, headers=headers, media_type=_TYPES[PurePath(name).suffix])


@functools.cache
def _read(name: str) -> tuple[bytes, str]:
    content = _STATIC.joinpath(*name.split("/")).read_bytes()
    return content, f'"{hashlib.sha256(content).hexdigest()[:32]}"'


for path, name in _FILES.items():
    route(
        "GET",
        path,
        Access.PUBLIC,
        summary="Give the page" if path == "/" else "",
        gives=("text/html",),
        is_enabled=lambda config: not config.general.disable_page,
    )(partial(page_file, name))
