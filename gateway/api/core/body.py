"""Reads a JSON request body of bounded size into a struct."""

import codecs
import functools
import re
from typing import Any, TypeVar

import msgspec
from msgspec.json import encode
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Send

from gateway import log
from gateway.api.core.body_stream import body_of
from gateway.api.core.context import RequestContext
from gateway.api.core.model_wait import until_model_is_known
from gateway.api.core.route import Model
from shared.errors import ErrorCode, RequestError, invalid, unsupported

MAX_BODY_BYTES = 32 * 2**20
# Decoding happens on the event loop, and its time goes by the number of values.
MAX_BODY_VALUES = 2_500_000
MAX_LOGGED_FIELDS = 256
# For schemas, tools and template variables, which other libraries walk by recursion.
MAX_DOCUMENT_BYTES = 2**20
MAX_DOCUMENT_DEPTH = 64
MAX_DOCUMENT_MEMBERS = 20_000

Body = TypeVar("Body", bound=msgspec.Struct)

_logged_fields: set[str] = set()


class FrontReplaced(BaseException):
    """The request belongs to a newer front. It passes every handler of errors on its way there."""

    def __init__(self, body: bytes) -> None:
        self.body = body
        self.send: Send | None = None  # to use for the reply, if its stream may have begun


async def read_fields(request: Request) -> dict[str, Any]:
    return (await read_body(request))[1]


async def read_object(request: Request) -> dict[str, Any]:
    """With its null fields, for a route to which they mean something. The body may be empty."""
    raw = await _read(request)
    if request.scope["context"].app.supervisor.is_released:
        raise FrontReplaced(raw)
    return _decode_object(raw or b"{}")


async def read_body(request: Request) -> tuple[bytes, dict[str, Any]]:
    """As it came, and its fields. A request counts as new until its body has arrived."""
    fields = decode_fields(raw := await _read(request))
    context: RequestContext = request.scope["context"]
    models = context.app.models
    is_any_away = any([s.replicas.is_awaited or s.dispatcher.is_on_standby for s in models])  # noqa: C419
    if is_any_away and Model in request.scope["route"].body:
        await until_model_is_known(request, fields)
    if context.app.supervisor.is_released:
        raise FrontReplaced(raw)
    return raw, fields


def decode_fields(raw: bytes) -> dict[str, Any]:
    """The body's top-level fields. One that is null counts as absent."""
    return {name: value for name, value in _decode_object(raw).items() if value is not None}


def _decode_object(raw: bytes) -> dict[str, Any]:
    if len(raw) > MAX_BODY_VALUES and sum(map(raw.count, b",[{")) > MAX_BODY_VALUES:
        message = f"The body has more than {MAX_BODY_VALUES} commas and opening brackets."
        raise RequestError(ErrorCode.BODY_TOO_LARGE, message)
    try:
        fields = msgspec.json.decode(raw.removeprefix(codecs.BOM_UTF8))
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise invalid(None, f"The body is not valid JSON in UTF-8: {error}") from None
    except RecursionError:
        raise invalid(None, "The body is nested too deeply.") from None
    if not isinstance(fields, dict):
        raise invalid(None, "The body must be a JSON object.")
    return fields


def convert(fields: dict[str, Any], body_type: type[Body]) -> Body:
    if unknown := fields.keys() - _field_names(body_type):
        _log_once(unknown)
    try:
        # Lax, because hand-written clients send "0.7" for 0.7 and 16.0 for 16.
        return msgspec.convert(fields, body_type, strict=False, str_keys=True)
    except msgspec.ValidationError as error:
        raise invalid(_field_in(str(error)), str(error).replace("`$.", "`")) from None
    except RecursionError:
        raise invalid(None, "The body is nested too deeply.") from None


def convert_exactly(fields: dict[str, Any], body_type: type[Body]) -> Body:
    """For a body in which any other field would be an option that is not honoured."""
    if unknown := fields.keys() - _field_names(body_type):
        name = min(unknown)[:80]
        raise unsupported(name, f"`{name}` is not a parameter that this route takes.")
    return convert(fields, body_type)


def take(fields: dict[str, Any], part_type: type[Body]) -> Body:
    """Remove the fields that `part_type` has, and convert them."""
    names = fields.keys() & _field_names(part_type)
    return convert({name: fields.pop(name) for name in names}, part_type)


def document(field: str, value: Any) -> str:
    """A free-form part of the body as JSON text, if it is within the limits."""
    level, members = [value], 0
    for _ in range(MAX_DOCUMENT_DEPTH):
        if (members := members + sum(map(len, level))) > MAX_DOCUMENT_MEMBERS:
            raise invalid(field, f"`{field}` has more than {MAX_DOCUMENT_MEMBERS} members.")
        level = [
            child
            for node in level
            for child in (node.values() if isinstance(node, dict) else node)
            if isinstance(child, dict | list)
        ]
        if not level:
            break
    else:
        raise invalid(field, f"`{field}` is nested more than {MAX_DOCUMENT_DEPTH} levels deep.")
    encoded = msgspec.json.encode(value)
    if len(encoded) > MAX_DOCUMENT_BYTES:
        raise invalid(field, f"`{field}` is larger than {MAX_DOCUMENT_BYTES} bytes.")
    return encoded.decode()


async def _read(request: Request) -> bytes:
    _check_size(int(request.headers.get("content-length", 0)))
    body, pieces, size = body_of(request), [], 0
    while not body.is_whole:
        if piece := await body.receive(request):
            _check_size(size := size + len(piece))
            body.hold(len(piece))
            pieces.append(piece)
    return b"".join(pieces)


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        message = f"The body is larger than the limit of {MAX_BODY_BYTES} bytes."
        raise RequestError(ErrorCode.BODY_TOO_LARGE, message)


@functools.cache
def _field_names(body_type: type[msgspec.Struct]) -> frozenset[str]:
    return frozenset(body_type.__struct_encode_fields__)


def _field_in(message: str) -> str | None:
    found = re.search(r"`\$\.(\w+)[^`]*`$", message) or re.search(r"field `(\w+)`", message)
    return found[1] if found else None


def _log_once(names: set[str]) -> None:
    for name in names:
        if len(_logged_fields) >= MAX_LOGGED_FIELDS:
            return
        if name[:80] not in _logged_fields:
            _logged_fields.add(name[:80])
            log.warning("Ignoring the unknown request field %r", name[:80])


def json_response(body: dict[str, Any]) -> Response:
    return Response(encode(body), media_type="application/json")
