"""The lines of the output and error files."""

from typing import Any

from msgspec import Raw
from msgspec.json import encode

from gateway.batches.records import Batch, Place
from gateway.json_lines import escape_line_breaks


def request_id(batch: Batch, place: Place) -> str:
    return f"batch_req_{batch.id.removeprefix('batch_')}_{place.line}"


def result_line(
    row_id: str,
    custom_id: str,
    reply: tuple[int, bytes] | None,
    error: tuple[str, str] | None = None,
) -> bytes:
    """`reply` is a status and a JSON body, and `error` a code and a message."""
    line: dict[str, Any] = {"id": row_id, "custom_id": custom_id, "response": None, "error": None}
    if reply:
        line["response"] = {"status_code": reply[0], "request_id": row_id, "body": Raw(reply[1])}
    if error:
        line["error"] = {"code": error[0], "message": error[1]}
    return escape_line_breaks(encode(line)) + b"\n"
