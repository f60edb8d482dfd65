"""The lines of a table that is text."""

import codecs
from collections.abc import Iterator

from gateway.batches.input import MAX_ROW_BYTES
from gateway.cli.batch.tables.table import Source
from shared.errors import StartError


def read_text_lines(source: Source, newline: str) -> Iterator[str]:
    path, encoding = source.path, codecs.lookup(source.encoding or "utf-8").name
    try:
        with path.open(encoding=encoding, newline=newline) as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_BYTES), ""), 1):
                if len(line) == MAX_ROW_BYTES:
                    raise StartError(f"line {number} of {path} is over {MAX_ROW_BYTES} bytes long")
                if number == 1 and "\0" in line:
                    raise UnicodeError
                yield line.removeprefix("\ufeff")  # joined files have one at each seam
    except UnicodeError:
        raise StartError(
            f"{path} is not {encoding} text. Save it as UTF-8, or name its encoding: Excel on "
            "Windows writes --encoding cp1252 in Western languages, and utf-16 as Unicode text."
        ) from None
