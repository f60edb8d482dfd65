"""/v1/files."""

import re
from collections.abc import AsyncIterator
from typing import Any, BinaryIO, Literal
from urllib.parse import quote

from msgspec import Struct, field
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from gateway.api.core.admin_log import log_if_admin
from gateway.api.core.body import convert, json_response, take
from gateway.api.core.context import RequestContext
from gateway.api.core.route import BYTES, FORM, Access, route
from gateway.api.dialects.batches.form import MAX_BYTES_BESIDE_FILE, Form
from gateway.api.dialects.batches.listing import ExpiresAfter, Paging, list_response, page_of
from gateway.batches.upload import Upload
from gateway.scheduler.tenant import REVOKED, Tenant
from gateway.storage.files import on_disk
from gateway.storage.schema import File
from shared.errors import ErrorCode, RequestError, invalid

MAX_NAME_LENGTH = 1024
MAX_LISTED = 10_000
DOWNLOAD_PIECE_BYTES = 256 * 1024


class FileFields(Struct):
    purpose: Literal["batch"]
    expires_after: ExpiresAfter = field(default_factory=ExpiresAfter)


class Purpose(Struct):
    purpose: Literal["batch", "batch_output"] | None = None


class AllKeys(Struct):
    all_keys: bool = False


@route("POST", "/v1/files", Access.KEY, body=(FileFields,), takes=FORM)
async def upload_file(context: RequestContext, request: Request) -> Response:
    """Upload a batch's input."""
    form = Form(request)
    least_size = int(request.headers.get("content-length", 0)) - MAX_BYTES_BESIDE_FILE
    store = await context.app.batches.store()
    async with Upload(
        store, context.key.owner, context.app.config.batches.max_file_bytes
    ) as upload:
        await upload.require_room(least_size)
        async for piece in form.file_content():
            await upload.write(piece)
        if len(form.filename) > MAX_NAME_LENGTH:
            raise invalid("file", f"The file's name is over {MAX_NAME_LENGTH} characters long.")
        seconds = _read_fields(form.fields).expires_after.seconds
        return json_response(_shown(await upload.keep(form.filename, seconds)))


@route("GET", "/v1/files", Access.KEY, query=(Paging, Purpose, AllKeys))
async def list_files(context: RequestContext, request: Request) -> Response:
    """List the files."""
    page, purpose = page_of(request, MAX_LISTED, MAX_LISTED), request.query_params.get("purpose")
    store = await context.app.batches.store()
    if not take(dict(request.query_params), AllKeys).all_keys:
        files = await store.files(context.key.owner, page, purpose or None)
        return list_response(list(map(_shown, files)), page)
    if not context.key.is_admin:
        raise RequestError(ErrorCode.FORBIDDEN, "`all_keys` needs an admin key.", "all_keys")
    names = {key.owner: key.name for key in context.app.keyring.keys}
    files = await store.files(None, page, purpose or None)
    return list_response([_shown(f) | {"key": names.get(f.owner)} for f in files], page)


@route("GET", "/v1/files/{id}", Access.KEY)
async def retrieve_file(context: RequestContext, request: Request) -> Response:
    """Describe a file."""
    return json_response(_shown(await _find(context, request)))


@route("DELETE", "/v1/files/{id}", Access.KEY)
async def delete_file(context: RequestContext, request: Request) -> Response:
    """Delete a file."""
    file_id = request.path_params["id"]
    await (await context.app.batches.store()).delete_file(context.key.may_remove_from, file_id)
    log_if_admin(request, "delete file", file_id)
    return json_response({"id": file_id, "object": "file", "deleted": True})


@route("GET", "/v1/files/{id}/content", Access.KEY, gives=(BYTES,))
async def file_content(context: RequestContext, request: Request) -> Response:
    """Download a file."""
    # Only as much as is on record: a running batch's file may end in half a line.
    file = await _find(context, request)
    # Results only grow, so this one form of range is enough to follow them.
    wanted = re.fullmatch(r"bytes=(\d{1,18})-", request.headers.get("range", ""))
    start = int(wanted[1]) if wanted else 0
    if wanted and start >= file.bytes:
        return Response(status_code=416, headers={"content-range": f"bytes */{file.bytes}"})
    headers = {
        "content-length": str(file.bytes - start),
        "content-type": "application/octet-stream",
        "content-disposition": f"attachment; filename*=UTF-8''{quote(file.name, safe='')}",
        "x-content-type-options": "nosniff",
    }
    if wanted:
        headers["content-range"] = f"bytes {start}-{file.bytes - 1}/{file.bytes}"
    opened = await on_disk(
        (await context.app.batches.store()).contents.open, file.id, start, file.bytes
    )
    context.app.batches.done_with_store()  # or a slow download would hold up a reload
    pieces = _pieces(opened, file.bytes - start, context.key.tenant)
    return _Download(opened, pieces, 206 if wanted else 200, headers)


class _Download(StreamingResponse):
    def __init__(
        self, file: BinaryIO, pieces: AsyncIterator[bytes], status: int, headers: dict[str, str]
    ) -> None:
        super().__init__(pieces, status, headers)
        self._file = file

    async def __call__(self, *connection: Any) -> None:
        with self._file:
            await super().__call__(*connection)


async def _pieces(file: BinaryIO, size: int, tenant: Tenant) -> AsyncIterator[bytes]:
    while piece := await on_disk(file.read, min(size, DOWNLOAD_PIECE_BYTES)):
        if tenant.is_revoked:
            raise RequestError.of(REVOKED)
        size -= len(piece)
        yield piece


async def _find(context: RequestContext, request: Request) -> File:
    store = await context.app.batches.store()
    return await store.file(context.key.owner, request.path_params["id"])


def _read_fields(raw: dict[str, bytes]) -> FileFields:
    text = {name: value.decode(errors="replace").strip() for name, value in raw.items()}
    if text.get("purpose") != "batch":
        raise invalid(
            "purpose", '`purpose` must be "batch": this server has no other use for files.'
        )
    names = ExpiresAfter.__struct_fields__
    expiry = {name: value for name in names if (value := text.get(f"expires_after[{name}]"))}
    return convert({"purpose": "batch", "expires_after": expiry}, FileFields)


def _shown(file: File) -> dict[str, Any]:
    return {
        "id": file.id,
        "object": "file",
        "bytes": file.bytes,
        "created_at": file.created_at,
        "expires_at": file.expires_at,
        "filename": file.name,
        "purpose": file.purpose,
        "status": "uploaded" if file.expires_at is None else "processed",
    }
