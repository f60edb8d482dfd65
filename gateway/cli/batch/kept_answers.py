"""What a table's run leaves for `--retry-failed`. A change here is a change of the stored format.

It is JSON Lines: the run's options, and then one line for each row of the output. The output itself
would not do, as a CSV file or a workbook cannot give an answer back exactly.
"""

import hashlib
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec import Struct

from gateway.cli.batch.options import TableOptions, Target
from gateway.cli.batch.row_task import Answer
from gateway.cli.batch.tables.table import Cells, as_text, to_json
from gateway.cli.batch.workspace import decode_stored
from shared.errors import StartError

FORMAT = 1


class KeptRun(Struct):
    format: int
    table: TableOptions
    target: Target
    output_sha256: str


class KeptRow(Struct, array_like=True):
    cells_hash: str
    answer: Answer | None  # None if it failed


def hash_cells(cells: Cells) -> str:
    """Of their text, so that the table may be saved again in another way."""
    return hashlib.blake2b(to_json(list(map(as_text, cells))), digest_size=8).hexdigest()


def read_run(path: Path) -> KeptRun:
    with path.open("rb") as file:
        return decode_stored(path, file.readline(), KeptRun, FORMAT)


def read_rows(path: Path) -> Iterator[KeptRow]:
    with path.open("rb") as file:
        file.readline()
        try:
            yield from map(msgspec.json.Decoder(KeptRow).decode, file)
        except msgspec.DecodeError as error:
            raise StartError(f"cannot read {path}: {error}") from None
