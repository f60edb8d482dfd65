"""An input that is a file of requests. Its output is their results, in the same order."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path

import msgspec

from gateway.api.core.route import ROUTES, InferenceRoute
from gateway.batches.input import Line, Row, model_of, parse_row, read_lines, validate
from gateway.cli.batch.options import Options
from gateway.cli.batch.progress import cannot_run
from gateway.cli.batch.results import ResultFile, Tally, parse_result
from gateway.cli.batch.workspace import Workspace, digest
from gateway.config.schema import DEFAULT_MODEL
from gateway.storage.schema import Place, Problem
from shared.errors import StartError

_TABLE_HINT = "If this is a table, give --prompt or --embed to say what to do with each row."


class RequestFile:
    def __init__(self, options: Options, workspace: Workspace) -> None:
        self._options, self._workspace = options, workspace
        first = _first_row(options.input)
        # Each row goes to its own route, so this matters only to rows that name none.
        paths = [route.path for route in ROUTES if isinstance(route, InferenceRoute)]
        self.endpoint = first.url if first.url in paths else "/v1/chat/completions"
        named = model_of(first)
        self.default_model = named if named and isinstance(named, str) else DEFAULT_MODEL
        self.settings = b""
        self.replaces: str | None = None
        if options.retry_failed:
            if not options.output.exists():
                raise StartError(f"there is no {options.output} whose failed rows could be retried")
            self.settings, self.replaces = b"retry", digest(options.output)

    def requests(self) -> Path | None:
        if not self._options.retry_failed:
            return self._options.input
        with (path := self._workspace.requests).open("wb") as file:
            file.writelines(line.text + b"\n" for line, _, earlier in self._rows() if not earlier)
        return path if path.stat().st_size else None

    def merge(self) -> Tally:
        tally = Tally()
        with contextlib.ExitStack() as stack, self._workspace.merged.open("wb") as target:
            results = ResultFile(stack, self._workspace.results)
            for line, custom_id, earlier in self._rows():
                if not (text := earlier or results.line(custom_id)):
                    raise StartError(f"the server has no result for line {line.place.line}")
                target.write(text.rstrip(b"\r\n") + b"\n")
                if error := (result := parse_result(text)).error:
                    tally.fail(line.place.line, error.code, error.message)
                else:
                    tally.complete(bool(result.response and result.response.body.is_cut_off))
        return tally

    def _rows(self) -> Iterator[tuple[Line, str, bytes | None]]:
        """Each with its id, and in a retry with its result if that is to be kept."""
        source, output = self._options.input, self._options.output
        rows = ((line, parse_row(line).custom_id) for line in read_lines(source, Place()))
        if not self._options.retry_failed:
            yield from ((line, custom_id, None) for line, custom_id in rows)
            return
        try:
            with contextlib.ExitStack() as stack:
                earlier, found = ResultFile(stack, output), 0
                for line, custom_id in rows:
                    found += bool(text := earlier.line(custom_id))
                    yield line, custom_id, text if text and not parse_result(text).error else None
        except msgspec.DecodeError as error:
            raise StartError(f"{output} is not the output of a file of requests: {error}") from None
        if found < earlier.count:
            raise StartError(f"{output} has results that are not for rows of {source}")


def _first_row(path: Path) -> Row:
    """Checks all of them before a model is loaded, or a gigabyte sent."""
    rows: list[Row] = []
    if problems := validate(path, sys.maxsize, lambda _, row: None if rows else rows.append(row)):
        if not rows and problems[0].code in ("invalid_file_format", "invalid_request"):
            problems = [problems[0], Problem("", _TABLE_HINT)]
        raise cannot_run(path, problems)
    return rows[0]
