"""Reads the files that a config comes from, and can give the same texts again later."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path

_texts: ContextVar[dict[str, str] | None] = ContextVar("texts", default=None)


@contextlib.contextmanager
def remembering(texts: dict[str, str]) -> Iterator[None]:
    """Files that are in `texts` are not read from disk, and others are added to it."""
    token = _texts.set(texts)
    try:
        yield
    finally:
        _texts.reset(token)


def read_source(path: Path) -> str:
    if (texts := _texts.get()) is None:
        texts = {}
    if str(path) not in texts:
        texts[str(path)] = path.read_text("utf-8-sig")
    return texts[str(path)]
