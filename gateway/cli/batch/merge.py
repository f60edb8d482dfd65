"""Puts results, which a server stores as they end, in the order of the input."""

from collections import Counter
from pathlib import Path

import msgspec

from gateway.batches.input import parse_row, read_lines, scratch_database
from gateway.storage.schema import Place, Problem
from shared.errors import StartError


class _Result(msgspec.Struct):
    custom_id: str
    error: Problem | None = None


def merge(requests: Path, results: Path, merged: Path) -> list[tuple[int, Problem]]:
    """For each code of failure, the commonest first: its count, and the first row that has it."""
    counts: Counter[str] = Counter()
    examples: dict[str, Problem] = {}
    decode = msgspec.json.Decoder(_Result).decode
    with scratch_database() as index, results.open("rb") as source, merged.open("wb") as target:
        index.execute("CREATE TABLE places (id TEXT PRIMARY KEY, offset INTEGER) WITHOUT ROWID")
        offset = 0
        for text in source:
            index.execute("INSERT INTO places VALUES (?, ?)", [decode(text).custom_id, offset])
            offset += len(text)
        for line in read_lines(requests, Place()):
            query = "SELECT offset FROM places WHERE id = ?"
            if not (found := index.execute(query, [parse_row(line).custom_id]).fetchone()):
                raise StartError(f"the server has no result for line {line.place.line}")
            source.seek(found[0])
            target.write(text := source.readline())
            if error := decode(text).error:
                counts[error.code] += 1
                first = Problem(error.code, error.message, line=line.place.line)
                examples.setdefault(error.code, first)
    return [(count, examples[code]) for code, count in counts.most_common()]
