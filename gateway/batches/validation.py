"""Checks a batch's whole input before any of it runs."""

import contextlib
import sqlite3
from collections.abc import Callable
from pathlib import Path

from gateway.batches.records import Place, Problem
from gateway.batches.rows import BadRowError, Line, Row, parse_row, read_lines

MAX_PROBLEMS = 100
SCRATCH_CACHE_KIB = 16 * 1024


def scratch_database() -> contextlib.closing[sqlite3.Connection]:
    """For a million ids in little memory. It spills into a temporary file that has no name."""
    database = sqlite3.connect("")
    database.execute(f"PRAGMA cache_size = -{SCRATCH_CACHE_KIB}")
    return contextlib.closing(database)


def validate(path: Path, max_rows: int, visit: Callable[[Row], None]) -> list[Problem]:
    """`visit` sees each good row, and can stop the work by raising."""
    problems: list[Problem] = []
    count = 0
    with scratch_database() as seen:
        seen.execute("CREATE TABLE ids (id TEXT PRIMARY KEY, line INTEGER) WITHOUT ROWID")
        for count, line in enumerate(read_lines(path, Place()), 1):
            if count > max_rows:
                message = f"The file has more than {max_rows} rows, which is --max-batch-rows."
                return [Problem("too_many_rows", message, line=line.place.line)]
            try:
                visit(_once(seen, line, parse_row(line)))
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
