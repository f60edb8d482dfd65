"""Orders a batch's rows so that those whose prompts begin alike run together.

A group runs where its first row is in the file, so rows that share nothing keep their places.
"""

import itertools
import operator
import sqlite3
import struct
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

import msgspec
from msgspec import Raw

from gateway.batches.input import Row
from gateway.storage.schema import Place

# Prompts are compared in pieces of this size. A shorter prefix saves next to nothing.
PIECE_BYTES = 256
_CHECKSUM_BYTES = 4
# An order file has one for each row: its line and its offset in the input.
ENTRY = struct.Struct("<QQ")

# What makes a prompt on any route, in the order in which a model reads it.
_FIELDS = (
    *("model", "cache_salt", "tools", "system", "instructions", "instruction", "messages"),
    *("prompt", "prompt_token_ids", "input", "query", "queries", "text_1"),
)
_decode = msgspec.json.Decoder(
    msgspec.defstruct("Prompt", [(name, Raw, Raw()) for name in _FIELDS])
).decode


class OrderPlanner:
    """It sorts in a scratch database, so its memory does not grow with the batch."""

    def __init__(self, scratch: sqlite3.Connection, check: Callable[[], None]) -> None:
        """`check` is called for each row, and may raise to stop."""
        self._db = scratch
        self._check = check
        self._has_long_prompts = False
        scratch.execute("CREATE TABLE rows (prompt BLOB, line INTEGER, offset INTEGER)")
        scratch.execute("CREATE TABLE shared (prefix BLOB, line INTEGER, offset INTEGER)")

    def add(self, place: Place, row: Row) -> None:
        prompt = _checksums(row)
        self._has_long_prompts |= bool(prompt)
        self._db.execute("INSERT INTO rows VALUES (?, ?, ?)", (prompt, place.line, place.offset))

    def write(self, target: BinaryIO) -> None:
        """Leaves it empty if the file's own order is as good."""
        if not self._has_long_prompts:
            return
        self._db.executemany("INSERT INTO shared VALUES (?, ?, ?)", self._shared_prefixes())
        query = f"""
            SELECT line, offset FROM shared
            WINDOW same_start AS (PARTITION BY substr(prefix, 1, {_CHECKSUM_BYTES}))
            ORDER BY
                CASE WHEN length(prefix) THEN min(line) OVER same_start ELSE line END, prefix, line
        """
        last, is_reordered = 0, False
        for line, offset in self._db.execute(query):
            self._check()
            target.write(ENTRY.pack(line, offset))
            last, is_reordered = line, is_reordered or line < last
        if not is_reordered:
            target.truncate(0)

    def _shared_prefixes(self) -> Iterator[tuple[bytes, int, int]]:
        """The longest that each row has in common with any other, which sorts next to it."""
        rows = self._db.execute("SELECT * FROM rows ORDER BY prompt")
        pairs, before = itertools.pairwise(itertools.chain(rows, [(b"", 0, 0)])), 0
        for (prompt, line, offset), (following, _, _) in pairs:
            self._check()
            after = sum(itertools.takewhile(bool, map(operator.eq, prompt, following)))
            yield prompt[: max(before, after) // _CHECKSUM_BYTES * _CHECKSUM_BYTES], line, offset
            before = after


def read_order(path: Path, start: Place) -> Iterator[tuple[Place, Place]]:
    """Each row's place in the input, and the place of the next entry in the order file."""
    with path.open("rb") as file:
        file.seek(start.offset)
        for number in itertools.count(start.line):
            if len(entry := file.read(ENTRY.size)) < ENTRY.size:
                return
            yield Place(*ENTRY.unpack(entry)), Place(number + 1, number * ENTRY.size)


def _checksums(row: Row) -> bytes:
    """One for each whole piece. It goes by the JSON text, which one program writes in one way."""
    if len(row.body) < PIECE_BYTES:
        return b""
    try:
        text = b"".join(msgspec.structs.astuple(_decode(row.body)))
    except (msgspec.DecodeError, RecursionError):  # the row's route judges it
        return b""
    ends = range(PIECE_BYTES, len(text) + 1, PIECE_BYTES)
    return struct.pack(f">{len(ends)}I", *[zlib.crc32(text[e - PIECE_BYTES : e]) for e in ends])
