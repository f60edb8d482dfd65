"""Tables for people, and CSV for spreadsheets. In both, a name stays text."""

import contextlib
import csv
import io
import re
import sys
import unicodedata
from collections.abc import Sequence

Cell = str | int

# A spreadsheet would take these for a formula, a number or a date.
_NOT_TEXT = re.compile(r"[\s=+\-@＝＋－＠].*|\.?\d[\d\s.,:/%eE+-]*", re.DOTALL)  # noqa: RUF001


def write(text: str) -> None:
    """In UTF-8, as no locale may make a command that has done its work look failed."""
    with contextlib.suppress(BrokenPipeError):
        sys.stdout.buffer.write(text.encode())
        sys.stdout.buffer.flush()


def as_table(heads: Sequence[str], rows: Sequence[Sequence[Cell]]) -> str:
    is_numeric = [any(isinstance(row[n], int) for row in rows) for n in range(len(heads))]
    lines = [[_shown(cell) for cell in row] for row in (heads, *rows)]
    widths = [max(map(_width, column)) for column in zip(*lines, strict=True)]
    text = ""
    for line in lines:
        cells = []
        for cell, width, is_right in zip(line, widths, is_numeric, strict=True):
            padding = " " * (width - _width(cell))
            cells.append(padding + cell if is_right else cell + padding)
        text += "  ".join(cells).rstrip() + "\n"
    return text


def as_csv(heads: Sequence[str], rows: Sequence[Sequence[Cell]]) -> str:
    csv.writer(text := io.StringIO()).writerows([heads, *rows])
    return text.getvalue()


def as_text_cell(name: str) -> str:
    return f"'{name}" if _NOT_TEXT.fullmatch(name) else name


def _shown(cell: Cell) -> str:
    if isinstance(cell, int):
        return f"{cell:,}"
    return cell if cell.isprintable() else repr(cell)


def _width(text: str) -> int:
    return sum(1 + (unicodedata.east_asian_width(letter) in "WF") for letter in text)
