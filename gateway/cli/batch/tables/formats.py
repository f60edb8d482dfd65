"""Chooses a table's format by its extension, and imports only that format's library."""

import importlib
from pathlib import Path
from typing import Protocol, cast

from gateway.cli.batch.tables.table import Column, OutputRows, Source, Table
from shared.errors import StartError

_WRITTEN = {
    **dict.fromkeys((".csv", ".tsv"), "delimited"),
    **dict.fromkeys((".jsonl", ".ndjson"), "records"),
    ".parquet": "parquet",
    ".xlsx": "workbook",
}
_READ = {
    **_WRITTEN,
    ".txt": "delimited",
    ".json": "records",
    **dict.fromkeys((".xlsm", ".xlsb", ".xls", ".ods"), "workbook"),
}


class Format(Protocol):
    def read(self, source: Source) -> Table: ...

    def write(
        self, path: Path, suffix: str, table: Table, added: list[Column], rows: OutputRows
    ) -> None:
        """`path` is a draft, and `suffix` that of the output."""


def input_format(path: Path) -> Format:
    return _format(path, _READ)


def output_format(path: Path) -> Format:
    return _format(path, _WRITTEN)


def _format(path: Path, modules: dict[str, str]) -> Format:
    if not (name := modules.get(path.suffix.lower())):
        raise StartError(f"the name of the table {path} must end in one of {', '.join(modules)}")
    try:
        return cast(Format, importlib.import_module(f"{__package__}.{name}"))
    except ModuleNotFoundError as error:
        if error.name != "pyarrow":
            raise
        raise StartError(
            f"{path} needs pyarrow: run `uv sync --extra parquet`, or `pip install pyarrow`"
        ) from None
