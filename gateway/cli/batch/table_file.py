"""An input that is a table. Each row becomes a request, and its answer becomes further cells."""

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from gateway.batches.input import MAX_ROW_BYTES
from gateway.cli.batch import kept_answers
from gateway.cli.batch.kept_answers import KeptRow, KeptRun, hash_cells
from gateway.cli.batch.options import Options
from gateway.cli.batch.progress import describe
from gateway.cli.batch.results import ResultFile, RowError, Tally, parse_result
from gateway.cli.batch.row_task import Answer, ChatTask, EmbeddingTask
from gateway.cli.batch.tables.formats import input_format, output_format
from gateway.cli.batch.tables.table import Cells, Column, OutputRows, Source, to_json, unique_names
from gateway.cli.batch.workspace import Workspace, digest
from gateway.storage.schema import Problem
from shared.errors import StartError

_NO_DIGEST = "0" * 64


class _Row(NamedTuple):
    custom_id: str
    number: int
    cells: Cells
    earlier: Answer | None  # in a retry, if it is to be kept


class TableFile:
    def __init__(self, options: Options, workspace: Workspace) -> None:
        self._workspace = workspace
        self.replaces: str | None = None
        if options.retry_failed:
            options, self.replaces = _with_earlier_options(options, workspace)
        self.options, given, target = options, options.table, options.target
        given.check()
        body = given.body | ({"model": target.model} if target.url and target.model else {})
        self.settings = to_json([given, body, options.retry_failed])
        self._task = task = (
            EmbeddingTask(given.embed, body) if given.embed else ChatTask(given, body)
        )
        self.endpoint, self.default_model = task.endpoint, task.default_model
        self._output_format = output_format(options.output)
        source = Source(options.input, task.wanted, given.encoding, given.sheet)
        whole = input_format(options.input).read(source)
        self._table = replace(whole, rows=lambda: itertools.islice(whole.rows(), given.limit))
        self._added = self._name_columns([*task.columns, Column("error", "string")])
        self._fits: Callable[[Any], bool] | None = None
        if options.output.suffix.lower() == ".xlsx":
            from gateway.cli.batch.tables import workbook

            workbook.require_fit(self._table, self._added)
            self._fits = workbook.fits
        for note in self._table.notes:
            print(note, file=sys.stderr)

    def requests(self) -> Path | None:
        count, first_fault = 0, None
        with (path := self._workspace.requests).open("wb") as file:
            for row in self._rows():
                count += 1
                try:
                    file.write(b"" if row.earlier else self._request(row))
                except RowError as error:
                    first_fault = first_fault or Problem(error.code, str(error), line=row.number)
        if not count:
            raise StartError(f"{self._table.path} has a header, and no rows")
        if path.stat().st_size:
            return path
        if first_fault and not self.options.retry_failed:
            raise StartError(f"no row can be run. On {describe(first_fault, self._table.unit)}")
        return None

    def merge(self) -> Tally:
        options, workspace, tally = self.options, self._workspace, Tally(self._table.unit)
        run = KeptRun(kept_answers.FORMAT, options.table, options.target, _NO_DIGEST)
        with contextlib.ExitStack() as stack, workspace.new_answers.open("wb") as kept:
            kept.write(to_json(run) + b"\n")
            rows = self._output_rows(ResultFile(stack, workspace.results), kept, tally)
            suffix = options.output.suffix.lower()
            self._output_format.write(workspace.merged, suffix, self._table, self._added, rows)
            run.output_sha256 = digest(workspace.merged)
            kept.seek(0)
            kept.write(to_json(run))
        return tally

    def _name_columns(self, columns: list[Column]) -> list[Column]:
        names = unique_names([column.name for column in columns], self._table.columns)
        self._table.notes += [
            f"The name {column.name!r} is taken, so that new column is {name!r}."
            for column, name in zip(columns, names, strict=True)
            if name != column.name
        ]
        return [column._replace(name=name) for column, name in zip(columns, names, strict=True)]

    def _rows(self) -> Iterator[_Row]:
        table, is_retry = self._table, self.options.retry_failed
        kept_rows = kept_answers.read_rows(self._workspace.answers) if is_retry else iter(())
        advice = (
            "A retry needs the same rows in the same order, and only failed ones may be edited."
        )
        for count, (number, cells) in enumerate(table.rows(), 1):
            earlier = None
            if (kept := next(kept_rows, None)) and kept.answer:
                if kept.cells_hash != hash_cells(cells):
                    raise StartError(f"{table.unit} {number} of {table.path} has changed. {advice}")
                try:
                    self._cells(earlier := kept.answer)
                except RowError:
                    raise StartError(
                        f"the answer that {table.unit} {number} already has does not fit the new "
                        "options. Keep the earlier --schema, or run every row into another -o."
                    ) from None
            yield _Row(str(count), number, cells, earlier)
        if next(kept_rows, None):
            source = "--limit or the input" if self.options.table.limit else "the input"
            raise StartError(f"{source} has fewer rows than {self.options.output}. {advice}")

    def _request(self, row: _Row) -> bytes:
        # An empty cell is the same in every format, whether its file has null or no text there.
        table, cells = self._table, ["" if cell is None else cell for cell in row.cells]
        named = {name: cells[place] for name, place in table.wanted.items()}
        body = self._task.body(dict(zip(table.columns, cells, strict=True)), named)
        if len(line := to_json({"custom_id": row.custom_id, "body": body}) + b"\n") > MAX_ROW_BYTES:
            raise RowError("row_too_large", f"The request is over {MAX_ROW_BYTES} bytes long.")
        return line

    def _output_rows(self, results: ResultFile, kept: BinaryIO, tally: Tally) -> OutputRows:
        for row in self._rows():
            try:
                answer = row.earlier or self._answer(row, results)
                added, kept_answer = [*self._cells(answer), None], answer
                tally.complete(answer.is_cut_off)
            except RowError as error:
                added = [*[None] * len(self._task.columns), f"{error.code}: {error}"]
                kept_answer = None
                tally.fail(row.number, error.code, str(error))
            kept.write(to_json(KeptRow(hash_cells(row.cells), kept_answer)) + b"\n")
            yield row.cells, added

    def _answer(self, row: _Row, results: ResultFile) -> Answer:
        if not (line := results.line(row.custom_id)):
            self._request(row)  # it raises whatever kept the row from being sent
            raise RowError("not_run", "The server has no result for this row.")
        if (result := parse_result(line)).error:
            raise RowError(result.error.code, result.error.message)
        assert result.response
        return self._task.answer(result.response.body)

    def _cells(self, answer: Answer) -> Cells:
        cells = self._task.cells(answer)
        if self._fits and not all(map(self._fits, cells)):
            raise RowError("too_long", "The answer is too long for a cell of a workbook.")
        return cells


def _with_earlier_options(options: Options, workspace: Workspace) -> tuple[Options, str]:
    """Also gives the digest of the output that the earlier run wrote."""
    if not workspace.answers.exists():
        raise StartError(
            f"there is nothing to retry, as {workspace.answers} is missing. A run leaves it "
            "only when it has ended with failed rows. To finish an interrupted run, give its own "
            "command again."
        )
    run = kept_answers.read_run(workspace.answers)
    table, target = options.table.over(run.table), options.target.over(run.target)
    return replace(options, table=table, target=target), run.output_sha256
