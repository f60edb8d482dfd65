"""Reads the rows of a batch that have no result, in the order in which they are to run."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from gateway.batches.input import BadRowError, Line, Row, parse_row, read_lines
from gateway.batches.order import read_order
from gateway.batches.progress import ProgressTracker
from gateway.storage.files import FileStore, damaged, on_disk
from gateway.storage.schema import Batch, Place

ROWS_AT_A_TIME = 256
BYTES_AT_A_TIME = 2**20


class OpenRow(NamedTuple):
    place: Place
    size: int
    row: Row


class RowReader:
    def __init__(self, batch: Batch, contents: FileStore, tracker: ProgressTracker) -> None:
        self._input = contents.path(batch.input_file_id)
        self._order = contents.path(batch.order_file_id) if batch.order_bytes else None
        self._tracker = tracker
        self._left_open = list(tracker.unanswered)

    async def read(self) -> list[OpenRow]:
        """A few, or none at the end. A read that fails or is cancelled changes nothing."""
        unread = self._tracker.unread
        if self._left_open:
            lines = ((_line_at(self._input, place), unread) for place in self._left_open)
            rows, _ = await on_disk(self._some, lines, unread)
            del self._left_open[: len(rows)]
        else:
            rows, unread = await on_disk(self._some, self._lines_from(unread), unread)
            self._tracker.open([row.place for row in rows], unread)
        return rows

    def _lines_from(self, start: Place) -> Iterator[tuple[Line, Place]]:
        """Each with the place at which to go on after it."""
        if self._order:
            for place, end in read_order(self._order, start):
                yield _line_at(self._input, place), end
        else:
            yield from ((line, line.end) for line in read_lines(self._input, start))

    def _some(
        self, lines: Iterable[tuple[Line, Place]], unread: Place
    ) -> tuple[list[OpenRow], Place]:
        rows, size = [], 0
        for line, end in lines:
            try:
                rows.append(OpenRow(line.place, len(line.text), parse_row(line)))
            except BadRowError:  # it passed validation
                raise damaged(self._input.name) from None
            size, unread = size + len(line.text), end
            if size >= BYTES_AT_A_TIME or len(rows) == ROWS_AT_A_TIME:
                break
        return rows, unread


def _line_at(path: Path, place: Place) -> Line:
    if line := next(read_lines(path, place), None):
        return line
    raise damaged(path.name)
