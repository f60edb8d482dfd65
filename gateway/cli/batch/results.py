"""A batch's results, which a server stores in the order in which they end."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Raw, Struct

from gateway.batches.input import scratch_database
from gateway.storage.schema import Problem


class RowError(Exception):
    """Why one row has no answer."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class _Message(Struct):
    content: str | None = None


class _Choice(Struct):
    message: _Message | None = None
    finish_reason: str | None = None


class Body(Struct):
    """The little that is needed of an answer, on any route."""

    choices: list[_Choice] = []
    data: Raw = Raw()
    stop_reason: Any = None
    incomplete_details: dict[str, Any] | None = None
    finish_reason: str | list[str] = ""

    @property
    def is_cut_off(self) -> bool:
        own = self.finish_reason if isinstance(self.finish_reason, list) else [self.finish_reason]
        reasons = [*own, *(choice.finish_reason for choice in self.choices), self.stop_reason]
        reasons.append((self.incomplete_details or {}).get("reason"))
        return any(reason in _LIMITS for reason in reasons)


_LIMITS = ("length", "max_tokens", "max_output_tokens", "model_context_window_exceeded")


class _Response(Struct):
    body: Body


class Result(Struct):
    custom_id: str
    response: _Response | None
    error: Problem | None


class _Identified(Struct):
    custom_id: str


parse_result = msgspec.json.Decoder(Result).decode


class ResultFile:
    """Finds a row's line by its `custom_id`, in little memory."""

    def __init__(self, stack: contextlib.ExitStack, path: Path) -> None:
        self._index = stack.enter_context(scratch_database())
        self._file = stack.enter_context(path.open("rb"))
        self._index.execute("CREATE TABLE places (id TEXT PRIMARY KEY, offset) WITHOUT ROWID")
        self.count = self._index.executemany(
            "REPLACE INTO places VALUES (?, ?)", self._ids()
        ).rowcount

    def line(self, custom_id: str) -> bytes | None:
        query = "SELECT offset FROM places WHERE id = ?"
        if found := self._index.execute(query, [custom_id]).fetchone():
            self._file.seek(found[0])
            return self._file.readline()
        return None

    def _ids(self) -> Iterator[tuple[str, int]]:
        offset, decode = 0, msgspec.json.Decoder(_Identified).decode
        for text in self._file:
            yield decode(text).custom_id, offset
            offset += len(text)


@dataclass
class Tally:
    """Of the rows in the output."""

    unit: str = "line"  # what the input's numbers count
    completed: int = 0
    cut_off: int = 0  # of those
    failures: Counter[str] = field(default_factory=Counter)  # by code
    first_failures: dict[str, Problem] = field(default_factory=dict)

    def complete(self, is_cut_off: bool) -> None:
        self.completed += 1
        self.cut_off += is_cut_off

    def fail(self, number: int, code: str, message: str) -> None:
        self.failures[code] += 1
        self.first_failures.setdefault(code, Problem(code, message, line=number))
