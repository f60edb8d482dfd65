"""Finds the table in a sheet or a CSV file, which may also have a title and empty rows."""

import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

from gateway.cli.batch.tables.table import (
    Cells,
    NumberedRows,
    Source,
    Table,
    as_name,
    find_columns,
    loose,
    unique_names,
)
from shared.errors import StartError

# The header is among this many of the first rows that are not empty.
ROWS_SEARCHED = 50


class Header(NamedTuple):
    number: int
    names: list[str]
    rows_above: int

    def fit(self, source: Source) -> tuple[int, int]:
        """The higher, the likelier that the file has been read in the right way."""
        names = set(map(loose, self.names))
        return sum(loose(name) in names for name in source.wanted), sum(map(bool, self.names))


def find_header(source: Source, grid: NumberedRows) -> Header:
    """The first row with the most of the wanted columns, or else the first that is no title.

    A row that lies under one as wide as itself is data, even if a cell has a column's name.
    """
    rows: list[Header] = []
    widths: list[int] = []
    block: list[int] = []  # the widths since the last empty row
    for number, cells in grid:
        if not _is_filled(cells):
            block = []
            continue
        row = Header(number, list(map(as_name, cells)), len(widths))
        widths.append(width := row.fit(source)[1])
        if max(block, default=0) < width or block == [1]:
            rows.append(row)
        block.append(width)
        if len(widths) == ROWS_SEARCHED:
            break
    fits, usual = [row.fit(source) for row in rows], statistics.median(widths or [0])
    scores = [(matches, 2 * width > usual) for matches, width in fits]
    return rows[scores.index(max(scores))] if rows else Header(0, [], 0)


def table_under(
    header: Header, source: Source, grid: Callable[[], NumberedRows], unit: str, empty: Any
) -> Table:
    """It reads all the rows, so that a fault in the last one is found before any is run."""
    names, width = header.names, len(header.names)
    wanted = find_columns(source, names)

    def body() -> NumberedRows:
        for number, cells in grid():
            if number > header.number and _is_filled(cells) and not _repeats(cells, names):
                if len(cells) > width and _is_filled(cells[width:]):
                    raise StartError(
                        f"{unit} {number} of {source.path} has {len(cells)} cells, and its header "
                        f"has {width}. A cell that holds the delimiter must be in double quotes."
                    )
                yield number, cells + [empty] * (width - len(cells))

    unused = {place for place, name in enumerate(names) if not name}
    for _, cells in body():
        if unused:
            unused = {place for place in unused if not _is_filled([cells[place]])}
    kept = [place for place in range(width) if place not in unused]
    titles = [names[place] or f"column_{count}" for count, place in enumerate(kept, 1)]
    return Table(
        source.path,
        unique_names(titles),
        {name: kept.index(place) for name, place in wanted.items()},
        lambda: ((number, [cells[place] for place in kept]) for number, cells in body()),
        unit,
        [f"The header is on {unit} {header.number}, and what is above it is left out."]
        * bool(header.rows_above),
    )


def _is_filled(cells: Cells) -> bool:
    return any(cell.strip() if isinstance(cell, str) else cell is not None for cell in cells)


def _repeats(cells: Cells, names: list[str]) -> bool:
    """Files that were joined have the header at each seam."""
    return len(cells) == len(names) > 1 and all(
        as_name(cell) == name for cell, name in zip(cells, names, strict=True)
    )
