"""Yields the rows of a batch that have no result, a few at a time."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from gateway.batches.ledger import Ledger
from gateway.batches.records import Place
from gateway.batches.rows import BadRowError, Line, Row, parse_row, read_lines
from gateway.batches.shelf import damaged
from gateway.batches.storage import on_disk

ROWS_AT_A_TIME = 256
BYTES_AT_A_TIME = 2**20


class OpenRow(NamedTuple):
    place: Place
    end: Place
    row: Row

    @property
    def size(self) -> int:
        return self.end.offset - self.place.offset


class Reader:
    def __init__(self, path: Path, ledger: Ledger) -> None:
        self._path = path
        self._ledger = ledger
        self._left_open = list(ledger.unanswered)

    async def read(self) -> list[OpenRow]:
        """Nothing at the end. A read that fails or is cancelled changes nothing."""
        if self._left_open:
            rows = await on_disk(self._some, map(self._line_at, self._left_open))
            del self._left_open[: len(rows)]
        elif rows := await on_disk(self._some, read_lines(self._path, self._ledger.unread)):
            self._ledger.open([row.place for row in rows], rows[-1].end)
        return rows

    def _line_at(self, place: Place) -> Line:
        if line := next(read_lines(self._path, place), None):
            return line
        raise damaged(self._path.name)

    def _some(self, lines: Iterable[Line]) -> list[OpenRow]:
        rows, size = [], 0
        for line in lines:
            try:
                rows.append(OpenRow(line.place, line.end, parse_row(line)))
            except BadRowError:  # it passed validation
                raise damaged(self._path.name) from None
            if (size := size + len(line.text)) >= BYTES_AT_A_TIME or len(rows) == ROWS_AT_A_TIME:
                break
        return rows
