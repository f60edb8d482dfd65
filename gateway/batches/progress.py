"""Knows which rows of a batch have a result, and holds results until they are stored.

Rows are read in a fixed order and few are open at a time, so a batch's whole state is a place in
that order and a short list. Neither a commit nor a restart costs more as the batch grows.
"""

from typing import Any, NamedTuple

from msgspec import Raw
from msgspec.json import encode

from gateway.json_lines import escape_line_breaks
from gateway.requests.generation import TokenUsage
from gateway.storage.schema import Batch, Place, Progress, ResultCommit, Written
from gateway.telemetry.usage import RequestUsage

# Past this no row starts, so a slow or full disk holds the batch back.
MAX_UNSTORED_BYTES = 8 * 2**20


class RowResult(NamedTuple):
    line: bytes
    usage: TokenUsage | None  # None for a row that failed
    uncounted: RequestUsage | None = None  # the row counts once its result is stored


class ProgressTracker:
    def __init__(self, stored: Progress) -> None:
        self.unread = stored.unread
        self.unanswered = dict.fromkeys(stored.unanswered)
        self.uncounted_tokens = 0
        self._stored = stored
        self._results: list[RowResult] = []
        self._unstored_bytes = 0

    @property
    def is_full(self) -> bool:
        return self._unstored_bytes >= MAX_UNSTORED_BYTES

    def open(self, places: list[Place], end: Place) -> None:
        self.unanswered.update(dict.fromkeys(places))
        self.unread = end

    def answer(self, place: Place, result: RowResult) -> None:
        del self.unanswered[place]
        self._results.append(result)
        self._unstored_bytes += len(result.line)
        if usage := result.usage:
            self.uncounted_tokens += usage.prompt_tokens + usage.generated_tokens

    def commit(self) -> ResultCommit | None:
        """All that has not been confirmed. Storing it twice is the same as storing it once."""
        if not self._results:
            return None
        stored = self._stored
        output = [result.line for result in self._results if result.usage]
        errors = [result.line for result in self._results if not result.usage]
        usages = [result.usage for result in self._results if result.usage]
        progress = Progress(
            self.unread,
            list(self.unanswered),
            _with(stored.output, output),
            _with(stored.errors, errors),
            stored.input_tokens + sum(usage.prompt_tokens for usage in usages),
            stored.cached_tokens + sum(usage.cached_tokens for usage in usages),
            stored.output_tokens + sum(usage.generated_tokens for usage in usages),
            stored.reasoning_tokens + sum(usage.reasoning_tokens for usage in usages),
        )
        return ResultCommit(b"".join(output), b"".join(errors), progress)

    def confirm(self, commit: ResultCommit) -> None:
        rows = _rows(commit.progress) - _rows(self._stored)
        for _, usage, uncounted in self._results[:rows]:
            if usage:
                self.uncounted_tokens -= usage.prompt_tokens + usage.generated_tokens
            if usage and uncounted:
                uncounted.raise_to(usage.prompt_tokens, usage.cached_tokens, usage.generated_tokens)
        del self._results[:rows]
        self._unstored_bytes -= len(commit.output) + len(commit.errors)
        self._stored = commit.progress


def _with(written: Written, lines: list[bytes]) -> Written:
    return Written(written.file_id, written.bytes + sum(map(len, lines)), written.rows + len(lines))


def _rows(progress: Progress) -> int:
    return progress.output.rows + progress.errors.rows


def request_id(batch: Batch, place: Place) -> str:
    return f"batch_req_{batch.id.removeprefix('batch_')}_{place.line}"


def result_line(
    row_id: str,
    custom_id: str,
    reply: tuple[int, bytes] | None,
    error: tuple[str, str] | None = None,
) -> bytes:
    """`reply` is a status and a JSON body, and `error` a code and a message."""
    line: dict[str, Any] = {"id": row_id, "custom_id": custom_id, "response": None, "error": None}
    if reply:
        line["response"] = {"status_code": reply[0], "request_id": row_id, "body": Raw(reply[1])}
    if error:
        line["error"] = {"code": error[0], "message": error[1]}
    return escape_line_breaks(encode(line)) + b"\n"
