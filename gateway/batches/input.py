"""Reads and validates a batch's input: JSON Lines, with one request on each."""

import codecs
import contextlib
import sqlite3
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta, Raw, Struct

from gateway.storage.schema import Place, Problem

MAX_ROW_BYTES = 32 * 2**20
MAX_CUSTOM_ID_LENGTH = 512
MAX_PROBLEMS = 100
SCRATCH_CACHE_KIB = 16 * 1024

_WANTED = (
    "A batch file is JSON Lines in UTF-8, with one request on each line: "
    '{"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": {...}}'
)


class Line(NamedTuple):
    place: Place
    end: Place
    text: bytes


class Row(Struct):
    custom_id: Annotated[str, Meta(min_length=1, max_length=MAX_CUSTOM_ID_LENGTH)]
    body: Raw
    method: str | None = None
    url: str | None = None


class _Named(Struct):
    model: Any = None


class BadRowError(Exception):
    def __init__(self, line: Line, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.problem = Problem(code, message, param, line.place.line)


_decode_row = msgspec.json.Decoder(Row).decode
_decode_named = msgspec.json.Decoder(_Named).decode


def read_lines(path: Path, start: Place) -> Iterator[Line]:
    """Those that are not blank. Of one that is too long, only enough is kept to show that."""
    with path.open("rb") as file:
        number, offset = start.line, file.seek(start.offset)
        while text := file.readline(MAX_ROW_BYTES + 1):
            piece, size = text, len(text)
            while piece and not piece.endswith(b"\n"):
                size += len(piece := file.readline(MAX_ROW_BYTES))
            # Files that were joined have a byte-order mark at each seam.
            if size > MAX_ROW_BYTES or (text := text.removeprefix(codecs.BOM_UTF8).strip()):
                yield Line(Place(number, offset), Place(number + 1, offset + size), text)
            number, offset = number + 1, offset + size


def count_rows(path: Path) -> int:
    return sum(1 for _ in read_lines(path, Place()))


def parse_row(line: Line) -> Row:
    if line.text.startswith(b"["):
        raise BadRowError(line, "invalid_file_format", f"This is a JSON array. {_WANTED}")
    if len(line.text) > MAX_ROW_BYTES:
        raise BadRowError(line, "row_too_large", f"The line is over {MAX_ROW_BYTES} bytes long.")
    try:
        if b"\0" in line.text[:4]:  # any UTF-16, as JSON begins with ASCII
            raise UnicodeError
        text = line.text.decode()
    except UnicodeError:
        message = f"This is not UTF-8 text: it may be UTF-16, or compressed. {_WANTED}"
        raise BadRowError(line, "invalid_file_format", message) from None
    if not text.startswith("{") or text == "{":
        message = f"This is not a whole JSON object: it may be CSV, or indented JSON. {_WANTED}"
        raise BadRowError(line, "invalid_file_format", message)
    try:
        row = _decode_row(line.text)
    except msgspec.ValidationError as error:
        message = f"{str(error).replace('`$.', '`')}. {_WANTED}"
        raise BadRowError(line, "invalid_request", message) from None
    except (msgspec.DecodeError, RecursionError) as error:
        raise BadRowError(line, "invalid_json_line", f"This is not valid JSON: {error}") from None
    if (row.method or "POST").upper() != "POST":
        raise BadRowError(line, "invalid_request", '`method` must be "POST".', "method")
    if memoryview(row.body)[0] != ord("{"):
        raise BadRowError(line, "invalid_request", "`body` must be a JSON object.", "body")
    return row


def model_of(row: Row) -> Any:
    """Whatever the body has there. The row's route judges it."""
    try:
        return _decode_named(row.body).model
    except (msgspec.DecodeError, RecursionError):
        return None


def scratch_database() -> contextlib.closing[sqlite3.Connection]:
    """For a million ids in little memory. It spills into a temporary file that has no name."""
    database = sqlite3.connect("")
    database.execute(f"PRAGMA cache_size = -{SCRATCH_CACHE_KIB}")
    return contextlib.closing(database)


def validate(path: Path, max_rows: int, visit: Callable[[Place, Row], None]) -> list[Problem]:
    """Checks it all before any of it runs. `visit` sees each good row, and may raise to stop."""
    problems: list[Problem] = []
    count = 0
    with scratch_database() as seen:
        seen.execute("CREATE TABLE ids (id TEXT PRIMARY KEY, line INTEGER) WITHOUT ROWID")
        for count, line in enumerate(read_lines(path, Place()), 1):
            if count > max_rows:
                message = f"The file has more than {max_rows} rows, which is --max-batch-rows."
                return [Problem("too_many_rows", message, line=line.place.line)]
            try:
                visit(line.place, _once(seen, line, parse_row(line)))
            except BadRowError as error:
                problems.append(error.problem)
                # A file of another kind has the same fault on every line.
                is_other_kind = count == 1 and error.problem.code == "invalid_file_format"
                if is_other_kind or len(problems) == MAX_PROBLEMS:
                    break
    return problems if count else [Problem("empty_file", "The file has no rows.")]


def _once(seen: sqlite3.Connection, line: Line, row: Row) -> Row:
    insert = "INSERT OR IGNORE INTO ids VALUES (?, ?)"
    if seen.execute(insert, [row.custom_id, line.place.line]).rowcount:
        return row
    [first] = seen.execute("SELECT line FROM ids WHERE id = ?", [row.custom_id]).fetchone()
    message = f"The `custom_id` {row.custom_id!r} is also on line {first}."
    raise BadRowError(line, "duplicate_custom_id", message, "custom_id")
