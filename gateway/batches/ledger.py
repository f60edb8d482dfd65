"""Knows which rows of a batch have a result, and holds results until they are stored.

Rows are read in order and few are open at a time, so a batch's whole state is a place in its
input and a short list. Neither a commit nor a restart costs more as the batch grows.
"""

from typing import NamedTuple

from gateway.batches.records import Place, Progress, Written
from gateway.queue.usage import Usage

# Past this no row starts, so a slow or full disk holds the batch back.
MAX_UNSTORED_BYTES = 8 * 2**20


class Result(NamedTuple):
    line: bytes
    usage: Usage | None  # None for a row that failed


class Entry(NamedTuple):
    """Lines for the ends of the two result files, and the progress that counts them."""

    output: bytes
    errors: bytes
    progress: Progress


class Ledger:
    def __init__(self, stored: Progress) -> None:
        self.unread = stored.unread
        self.unanswered = dict.fromkeys(stored.unanswered)
        self._stored = stored
        self._results: list[Result] = []
        self._unstored_bytes = 0

    @property
    def is_full(self) -> bool:
        return self._unstored_bytes >= MAX_UNSTORED_BYTES

    def open(self, places: list[Place], end: Place) -> None:
        self.unanswered.update(dict.fromkeys(places))
        self.unread = end

    def answer(self, place: Place, result: Result) -> None:
        del self.unanswered[place]
        self._results.append(result)
        self._unstored_bytes += len(result.line)

    def entry(self) -> Entry | None:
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
        return Entry(b"".join(output), b"".join(errors), progress)

    def confirm(self, entry: Entry) -> None:
        del self._results[: _rows(entry.progress) - _rows(self._stored)]
        self._unstored_bytes -= len(entry.output) + len(entry.errors)
        self._stored = entry.progress


def _with(written: Written, lines: list[bytes]) -> Written:
    return Written(written.file_id, written.bytes + sum(map(len, lines)), written.rows + len(lines))


def _rows(progress: Progress) -> int:
    return progress.output.rows + progress.errors.rows
