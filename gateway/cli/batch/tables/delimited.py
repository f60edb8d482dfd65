"""CSV and TSV. Every cell is text."""

import codecs
import csv
import re
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from gateway.batches.input import MAX_ROW_BYTES
from gateway.cli.batch.tables.grid import Header, find_header, table_under
from gateway.cli.batch.tables.table import Column, NumberedRows, OutputRows, Source, Table, as_text
from gateway.cli.batch.tables.text import read_text_lines
from shared.errors import StartError

DELIMITERS = ",;\t|"
# A spreadsheet would evaluate it. A signed number is only a number.
_FORMULA = re.compile(r"(?![+-]\d+(\.\d+)?\Z)\s*[=+\-@＝＋－＠]")  # noqa: RUF001


class _Dialect(NamedTuple):
    delimiter: str
    has_spaces: bool = False  # after each delimiter
    has_quoting: bool = True


def read(source: Source) -> Table:
    """Takes the first dialect that fits the header best and in which every row can be read."""
    csv.field_size_limit(MAX_ROW_BYTES)
    faults = []
    for dialect, header in _dialects(source):
        try:
            table = table_under(header, source, partial(_grid, source, dialect), "line", "")
        except StartError as fault:
            faults.append(fault)
            continue
        with source.path.open("rb") as file:
            has_mark = file.read(3) == codecs.BOM_UTF8
        table.delimiter, table.is_for_excel = dialect.delimiter, has_mark or bool(source.encoding)
        return table
    raise faults[0]


def write(path: Path, suffix: str, table: Table, added: list[Column], rows: OutputRows) -> None:
    is_semicolon = table.delimiter == ";"  # its owner's spreadsheet expects the same again
    delimiter = "\t" if suffix == ".tsv" else ";" if is_semicolon else ","
    # What was in a CSV file before means no more in this one than it did there.
    copy = as_text if table.delimiter else _inert
    with path.open(
        "w", encoding="utf-8-sig" if table.is_for_excel else "utf-8", newline=""
    ) as file:
        writer = csv.writer(file, delimiter=delimiter)
        writer.writerow([*map(copy, table.columns), *(_inert(column.name) for column in added)])
        writer.writerows([*map(copy, cells), *map(_inert, new)] for cells, new in rows)


def _inert(cell: Any) -> str:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else as_text(cell)


def _dialects(source: Source) -> Iterator[tuple[_Dialect, Header]]:
    delimiters = sorted(DELIMITERS, key=lambda d: d != "\t" or source.path.suffix.lower() != ".tsv")
    headers = {
        delimiter: find_header(source, _grid(source, _Dialect(delimiter, True), strict=False))
        for delimiter in delimiters
    }
    best = max(header.fit(source) for header in headers.values())
    for delimiter, header in headers.items():
        if header.fit(source) == best:
            rows = _grid(source, _Dialect(delimiter), strict=False)
            later = next((cells[1:] for number, cells in rows if number == header.number), [])
            quoted = _Dialect(delimiter, bool(later) and all(c[:1] == " " for c in later))
            # Spreadsheets quote a TSV file's cells, and databases do not.
            plain = _Dialect(delimiter, has_quoting=False)
            if delimiter != "\t" or not _joins_whole_rows(source, header, quoted, plain):
                yield quoted, header
            if delimiter == "\t":
                yield plain, header


def _joins_whole_rows(source: Source, header: Header, quoted: _Dialect, plain: _Dialect) -> bool:
    """Whether each line is a full row, and yet quotes would make one row of several."""

    def widths(dialect: _Dialect) -> Counter[int]:
        rows = _grid(source, dialect, strict=False)
        return Counter(len(cells) for number, cells in rows if cells and number >= header.number)

    lines = widths(plain)
    return len(lines) == 1 and 1 not in lines and widths(quoted).total() < lines.total()


def _grid(source: Source, dialect: _Dialect, strict: bool = True) -> NumberedRows:
    reader = csv.reader(
        read_text_lines(source, newline=""),
        delimiter=dialect.delimiter,
        skipinitialspace=dialect.has_spaces,
        quoting=csv.QUOTE_MINIMAL if dialect.has_quoting else csv.QUOTE_NONE,
        strict=strict,
    )
    number = 1
    try:
        for cells in reader:
            yield number, cells
            number = reader.line_num + 1
    except csv.Error as error:
        raise StartError(
            f"the row on line {number} of {source.path} cannot be read: {error}. A cell that "
            'begins with " must end with one, and each " inside it must be doubled.'
        ) from None
