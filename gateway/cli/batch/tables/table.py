"""A table in a file, whatever its format."""

import base64
import difflib
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from shared.errors import StartError

MAX_COLUMNS = 16_384
COLUMNS_SHOWN = 50

Cells = list[Any]
# Each has the number under which its owner's editor shows it.
NumberedRows = Iterator[tuple[int, Cells]]
# The cells of an input row, and those that are added to it.
OutputRows = Iterable[tuple[Cells, Cells]]

to_json = msgspec.json.Encoder(enc_hook=str, decimal_format="number").encode


class Source(NamedTuple):
    path: Path
    wanted: frozenset[str]  # the columns that it must have, which also show where its header is
    encoding: str | None = None
    sheet: str | None = None


class Column(NamedTuple):
    """One that is added."""

    name: str
    type: str  # string, integer, number, boolean, vector or json, or one of the first four and []


@dataclass
class Table:
    path: Path
    columns: list[str]
    wanted: dict[str, int]  # the place of each of those columns
    rows: Callable[[], NumberedRows]  # each call reads it again
    unit: str = "line"  # what its numbers count
    notes: list[str] = field(default_factory=list)  # on what was left out
    delimiter: str | None = None  # if it is delimited text
    is_for_excel: bool = False  # which takes a CSV file for UTF-8 only if it has a byte-order mark


def as_text(cell: Any) -> str:
    if isinstance(cell, str):
        return cell
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return ""
    if isinstance(cell, bytes):
        return base64.b64encode(cell).decode()
    return to_json(cell).decode() if isinstance(cell, bool | list | tuple | dict) else str(cell)


def as_name(cell: Any) -> str:
    """As it looks, so that it can be typed."""
    return unicodedata.normalize("NFC", " ".join(as_text(cell).replace("\ufeff", "").split()))


def unique_names(names: Iterable[str], taken: Iterable[str] = ()) -> list[str]:
    """A name that is in use gets a number. Excel and SQL do not tell names apart by case."""
    names, used = list(names), {name.casefold() for name in taken}
    reserved, unique = set(map(str.casefold, names)), []
    for name in names:
        free, number = name, 1
        while free.casefold() in used or (number > 1 and free.casefold() in reserved):
            free = f"{name}_{(number := number + 1)}"
        used.add(free.casefold())
        unique.append(free)
    return unique


def loose(name: str) -> str:
    """So that `ticket_text` finds "Ticket text"."""
    return re.sub(r"[\s_-]+", "_", as_name(name).casefold())


def find_columns(source: Source, names: Sequence[str]) -> dict[str, int]:
    """The place of each wanted column. Its exact name counts before a loose one."""
    if len(names) > MAX_COLUMNS:
        raise StartError(f"{source.path} has more than {MAX_COLUMNS:,} columns")
    if not any(names):
        raise StartError(f"{source.path} has no rows")
    found = {}
    for wanted in sorted(source.wanted):
        places = [place for place, name in enumerate(names) if name == wanted]
        places = places or [
            place for place, name in enumerate(names) if loose(name) == loose(wanted)
        ]
        if not places:
            raise StartError(f"{source.path} has no column {wanted!r}. {_choices(wanted, names)}")
        if places[1:]:
            raise StartError(f"{source.path} has more than one column named {wanted!r}: rename one")
        [found[wanted]] = places
    return found


def _choices(missing: str, names: Sequence[str]) -> str:
    by_case = {name.casefold(): name for name in names if name}
    named = [repr(name[:100]) for name in names if name]
    text = f"Its columns are {', '.join(named[:COLUMNS_SHOWN])}"
    text += " and more." if len(named) > COLUMNS_SHOWN else "."
    for close in difflib.get_close_matches(missing.casefold(), by_case, 1, cutoff=0.5):
        text += f" Did you mean {by_case[close]!r}?"
    return text
