"""Reads a multipart form as it arrives. Starlette's reader would spool it to /tmp, unbounded."""

import logging
import re
from collections.abc import AsyncIterator
from urllib.parse import unquote_to_bytes

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.requests import Request

from gateway.api.core.body_stream import body_of
from shared.errors import ErrorCode, RequestError, invalid

PIECE_BYTES = 2**20
MAX_BYTES_BESIDE_FILE = 64 * 1024

_WANTED = "Send multipart/form-data with `file` and `purpose`: curl -F purpose=batch -F file=@FILE"

logging.getLogger("python_multipart").setLevel(logging.CRITICAL)  # it logs what it raises


class Form:
    def __init__(self, request: Request) -> None:
        self.fields: dict[str, bytes] = {}
        self.filename = ""
        self._request = request
        self._header_name = self._disposition = b""
        self._name = ""
        self._content = bytearray()
        self._content_bytes = 0
        self._is_whole = False

    async def file_content(self) -> AsyncIterator[bytes]:
        """At least one piece. After the last, the other fields are there too."""
        kind, options = parse_options_header(self._request.headers.get("content-type"))
        if kind != b"multipart/form-data" or not options.get(b"boundary"):
            raise invalid(None, _WANTED)
        try:
            parser, received = self._parser(options[b"boundary"]), 0
            body = body_of(self._request)
            while not body.is_whole:
                parser.write(piece := await body.receive(self._request))
                if received < PIECE_BYTES:  # more than that is never in memory
                    body.hold(len(piece))
                received += len(piece)
                if received - self._content_bytes > MAX_BYTES_BESIDE_FILE:
                    message = f"Beside `file`, a form may hold {MAX_BYTES_BESIDE_FILE} bytes."
                    raise RequestError(ErrorCode.BODY_TOO_LARGE, message)
                if len(self._content) >= PIECE_BYTES:
                    yield self._take_content()
        except FormParserError as error:
            raise invalid(None, f"The form is malformed: {error}. {_WANTED}") from None
        if not self._is_whole:
            raise invalid("file", "The form was cut off before its end.")
        if not self.filename:
            raise invalid("file", f"The form has no file. {_WANTED}")
        yield self._take_content()

    def _take_content(self) -> bytes:
        content, self._content = bytes(self._content), bytearray()
        return content

    def _parser(self, boundary: bytes) -> MultipartParser:
        return MultipartParser(
            boundary,
            {
                "on_header_field": self._on_header_name,
                "on_header_value": self._on_header_value,
                "on_header_end": lambda: setattr(self, "_header_name", b""),
                "on_headers_finished": self._on_part,
                "on_part_data": self._on_data,
                "on_end": lambda: setattr(self, "_is_whole", True),
            },
        )

    def _on_header_name(self, data: bytes, start: int, end: int) -> None:
        self._header_name += data[start:end]

    def _on_header_value(self, data: bytes, start: int, end: int) -> None:
        if self._header_name.lower() == b"content-disposition":
            self._disposition += data[start:end]

    def _on_part(self) -> None:
        disposition, self._disposition = self._disposition, b""
        _, options = parse_options_header(disposition)
        # The parser skips this form, in which .NET and older Python clients put other alphabets.
        if escaped := re.search(rb"; ?filename\*=(?i:utf-8)''([^;]+)", disposition):
            options[b"filename"] = unquote_to_bytes(escaped[1])
        self._name = options.get(b"name", b"").decode(errors="replace")
        if self._name != "file":
            self.fields[self._name] = b""
        elif self.filename:
            raise invalid("file", "A form may hold only one `file`.")
        elif b"filename" in options:
            self.filename = options[b"filename"].decode(errors="replace") or "upload"
        else:
            raise invalid("file", f"`file` is text, not a file. {_WANTED}")

    def _on_data(self, data: bytes, start: int, end: int) -> None:
        if self._name == "file":
            self._content += data[start:end]
            self._content_bytes += end - start
        else:
            self.fields[self._name] += data[start:end]
