"""Spreadsheets. One sheet is read, whole, and the output is a new workbook of values."""

import contextlib
import datetime
import math
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any

import xlsxwriter
from python_calamine import (
    CalamineError,
    CalamineSheet,
    CalamineWorkbook,
    CellError,
    MergedCellsNotSupported,
    SheetTypeEnum,
    SheetVisibleEnum,
)

from gateway.cli.batch.tables.grid import Header, find_header, table_under
from gateway.cli.batch.tables.table import (
    MAX_COLUMNS,
    Column,
    NumberedRows,
    OutputRows,
    Source,
    Table,
    as_text,
)
from shared.errors import StartError

MAX_ROWS = 1_048_575  # under the header
MAX_CELL_CHARS = 32_767
EXACT_DIGITS = 15
_TIME_FORMATS = {
    datetime.datetime: "yyyy-mm-dd hh:mm:ss",
    datetime.date: "yyyy-mm-dd",
    datetime.time: "hh:mm:ss",
    datetime.timedelta: "[h]:mm:ss",
}


def read(source: Source) -> Table:
    try:
        with CalamineWorkbook.from_path(source.path) as book:
            names = _sheets_to_search(source, book)
            sheet, header = _best_sheet(source, book, names)
    except CalamineError as error:
        raise StartError(f"{source.path} cannot be read as a workbook: {error}") from None
    try:
        table = table_under(header, source, partial(_grid, sheet), "row", None)
    except StartError as error:
        sheets = ", ".join(map(repr, names))
        raise StartError(f"{error} Its sheets are {sheets}." if names[1:] else str(error)) from None
    if names[1:]:
        table.notes.insert(0, f"Only the sheet {sheet.name!r} is read. --sheet chooses another.")
    table.is_for_excel = True
    return table


def require_fit(table: Table, added: list[Column]) -> None:
    """Before any row runs, as the writer would drop what is past these limits."""
    advice = "so choose an output in another format"
    if any(column.type == "vector" for column in added):
        raise StartError(f"a workbook cannot hold vectors, {advice}, such as .parquet")
    if len(table.columns) + len(added) > MAX_COLUMNS:
        raise StartError(f"a sheet holds {MAX_COLUMNS:,} columns, {advice}")
    for count, (number, cells) in enumerate(table.rows(), 1):
        if count > MAX_ROWS:
            raise StartError(f"a sheet holds {MAX_ROWS:,} rows, {advice}")
        if not all(map(fits, cells)):
            raise StartError(
                f"{table.unit} {number} of {table.path} has a cell of more than the "
                f"{MAX_CELL_CHARS:,} characters that a workbook allows, {advice}"
            )


def fits(cell: Any) -> bool:
    """Excel counts in UTF-16."""
    return len(as_text(cell).encode("utf-16-le")) <= 2 * MAX_CELL_CHARS


def write(path: Path, suffix: str, table: Table, added: list[Column], rows: OutputRows) -> None:
    options = {"constant_memory": True, "use_zip64": True, "tmpdir": path.parent}
    with xlsxwriter.Workbook(path, options) as book:
        sheet = book.add_worksheet()
        sheet.freeze_panes(1, 0)
        times = {kind: book.add_format({"num_format": f}) for kind, f in _TIME_FORMATS.items()}
        for place, name in enumerate(table.columns + [column.name for column in added]):
            _write_text(sheet, 0, place, name)
        for number, (cells, new) in enumerate(rows, 1):
            for place, cell in enumerate(cells + new):
                if isinstance(cell, bool):
                    sheet.write_boolean(number, place, cell)
                elif _is_excel_number(cell):
                    sheet.write_number(number, place, cell)
                elif _is_excel_time(cell):
                    sheet.write_datetime(number, place, cell, times[type(cell)])
                elif text := as_text(cell):
                    _write_text(sheet, number, place, text)


def _write_text(sheet: Any, row: int, column: int, text: str) -> None:
    if text.startswith("<r>") and text.endswith("</r>"):  # `write_string` would put it in as XML
        sheet.write_rich_string(row, column, text[:1], text[1:2], text[2:])
    else:
        sheet.write_string(row, column, text)


def _is_excel_number(cell: Any) -> bool:
    if isinstance(cell, int | Decimal):
        return len(Decimal(cell).as_tuple().digits) <= EXACT_DIGITS
    return isinstance(cell, float) and math.isfinite(cell)


def _is_excel_time(cell: Any) -> bool:
    is_naive = getattr(cell, "tzinfo", None) is None
    return type(cell) in _TIME_FORMATS and is_naive and getattr(cell, "year", 1901) > 1900


def _sheets_to_search(source: Source, book: CalamineWorkbook) -> list[str]:
    sheets = [sheet for sheet in book.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
    if source.sheet is None:
        names = [sheet.name for sheet in sheets if sheet.visible == SheetVisibleEnum.Visible]
    else:
        wanted = source.sheet.strip().casefold()
        names = [sheet.name for sheet in sheets if sheet.name.strip().casefold() == wanted][:1]
    if not names:
        known = ", ".join(repr(sheet.name) for sheet in sheets) or "none"
        raise StartError(f"--sheet must name a sheet of {source.path}, which has {known}")
    return names


def _best_sheet(
    source: Source, book: CalamineWorkbook, names: list[str]
) -> tuple[CalamineSheet, Header]:
    """The first that has the wanted columns, or else the nearest."""
    headers = {}
    for name in names:
        headers[name] = header = find_header(source, _grid(sheet := _load(book, name)))
        if header.names and header.fit(source)[0] == len(source.wanted):
            return sheet, header
    name = max(names, key=lambda name: headers[name].fit(source))
    return _load(book, name), headers[name]


def _load(book: CalamineWorkbook, name: str) -> CalamineSheet:
    return book.get_sheet_by_name(name, load_merged_cells=True)


def _grid(sheet: CalamineSheet) -> NumberedRows:
    """A cell that is merged down several rows belongs to each of them."""
    if not sheet.start:
        return
    merges: dict[int, list[tuple[int, int]]] = {}  # by first row: the column, and the last row
    with contextlib.suppress(MergedCellsNotSupported):
        for (top, left), (bottom, _) in sheet.merged_cell_ranges:
            merges.setdefault(top, []).append((left - sheet.start[1], bottom))
    filling: list[tuple[int, int, Any]] = []
    for index, raw in enumerate(sheet.iter_rows(preserve_errors=True, empty_as_none=True)):
        cells = list(map(_as_shown, raw))
        for place, _, cell in (filling := [fill for fill in filling if fill[1] >= index]):
            cells[place] = cell
        for place, bottom in merges.get(index, ()):
            if 0 <= place < len(cells):
                filling.append((place, bottom, cells[place]))
        yield index + 1, cells


def _as_shown(cell: Any) -> Any:
    if isinstance(cell, float) and cell.is_integer() and abs(cell) <= 2**53:
        return int(cell)  # a workbook has only floats
    return cell.value if isinstance(cell, CellError) else cell
