"""JSON Lines of plain records. The columns are the keys of all records, in the order first seen."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gateway.cli.batch.tables.table import (
    MAX_COLUMNS,
    Column,
    OutputRows,
    Source,
    Table,
    find_columns,
    to_json,
)
from gateway.cli.batch.tables.text import read_text_lines
from gateway.json_lines import escape_line_breaks
from shared.errors import StartError

_WANTED = "JSON Lines has one object on each line, and no array, comma or comment around them."


def read(source: Source) -> Table:
    keys: dict[str, Any] = {}
    for _, record in _records(source):
        keys |= record
        if len(keys) > MAX_COLUMNS:
            break
    names = list(keys)
    return Table(
        source.path,
        names,
        find_columns(source, names),
        lambda: ((number, list(map(record.get, names))) for number, record in _records(source)),
    )


def write(path: Path, suffix: str, table: Table, added: list[Column], rows: OutputRows) -> None:
    names = table.columns + [column.name for column in added]
    with path.open("wb") as file:
        for cells, new in rows:
            record = dict(zip(names, cells + new, strict=True))
            file.write(escape_line_breaks(to_json(record)) + b"\n")


def _records(source: Source) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in enumerate(read_text_lines(source, newline="\n"), 1):
        if not line.strip():
            continue
        where = f"line {number} of {source.path}"
        try:
            record = json.loads(line)  # unlike msgspec, it takes the NaN that Python writes
            if "\\u" in line:
                to_json(record)
        except UnicodeError:
            raise StartError(f"{where} has half of a character: a lone surrogate") from None
        except (ValueError, RecursionError) as error:
            cause = error.msg if isinstance(error, json.JSONDecodeError) else error
            raise StartError(f"{where} is not one whole JSON object ({cause}). {_WANTED}") from None
        if not isinstance(record, dict):
            raise StartError(f"{where} is not a JSON object. {_WANTED}")
        yield number, record
