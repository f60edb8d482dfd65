"""Tokenizes only the parts of a prompt that its key has not sent lately.

A tokenizer treats the text between two added tokens by itself. So a prompt can be cut before a
control token, and each part has the ids that it would have in the whole.
"""

import re
import sys
import threading
from typing import Literal, NamedTuple

from cachetools import LRUCache

from engine_worker.processing.text.control_tokens import Pieces, any_of
from engine_worker.processing.text.tokenizer import Tokenizer

MAX_BYTES = 128 * 2**20
ENTRY_BYTES = 400  # beside its text and its ids
# A shorter prompt is tokenized sooner than it is cut up.
FEWEST_CHARS = 2000

Salt = str | Literal[False] | None  # a request's `cache_salt`, which differs for each key
NOT_CACHED: Salt = False  # for a prompt whose key is not known
_Key = tuple[Salt, bool, int | None, str]


class _Entry(NamedTuple):
    ids: tuple[int, ...]
    size: int


class IdCache:
    def __init__(self, tokenizer: Tokenizer, max_bytes: int = MAX_BYTES) -> None:
        self._tokenizer = tokenizer
        self._ids = tokenizer.boundary_tokens
        self._names = {token: name for name, token in self._ids.items()}
        self._boundary = re.compile(f"({any_of(self._ids)})")
        self._entries = LRUCache[_Key, _Entry](max_bytes, lambda entry: entry.size)
        self._numbers: dict[int, int] = {}  # one object for each id, so that it takes 8 bytes
        self._lock = threading.Lock()

    def encode(self, text: str, add_special_tokens: bool, salt: Salt) -> list[int]:
        is_skipped = salt is NOT_CACHED or len(text) < FEWEST_CHARS
        if is_skipped or len(parts := self._boundary.split(text)) == 1:
            return self._tokenizer.encode(text, add_special_tokens)
        pieces = Pieces(parts[::2], [self._ids[name] for name in parts[1::2]])
        ids = self._look_up(pieces, salt, is_plain=False)
        return self._tokenizer.framed(ids) if add_special_tokens else ids

    def encode_pieces(self, pieces: Pieces, salt: Salt) -> list[int]:
        is_skipped = salt is NOT_CACHED or sum(map(len, pieces.texts)) < FEWEST_CHARS
        if is_skipped or not self._names.keys() >= set(pieces.control_ids):
            return self._tokenizer.encode_pieces(pieces)
        return self._look_up(pieces, salt, is_plain=True)

    def _look_up(self, pieces: Pieces, salt: Salt, is_plain: bool) -> list[int]:
        parts = zip([None, *pieces.control_ids], pieces.texts, strict=True)
        keys = [(salt, is_plain, opening, text) for opening, text in parts]
        with self._lock:
            found = {key: self._entries.get(key) for key in keys}
        ids: list[int] = []
        for key in keys:
            found[key] = entry = found[key] or self._add(key)
            ids += entry.ids
        return ids

    def _add(self, key: _Key) -> _Entry:
        _, is_plain, opening, text = key
        if not is_plain:
            name = "" if opening is None else self._names[opening]
            ids = self._tokenizer.encode(name + text, False)
        elif opening is None:
            ids = self._tokenizer.encode_pieces(Pieces([text], []))
        else:
            ids = self._tokenizer.encode_pieces(Pieces(["", text], [opening]))
        shared = tuple(map(self._numbers.setdefault, ids, ids))
        entry = _Entry(shared, ENTRY_BYTES + sys.getsizeof(text) + sys.getsizeof(shared))
        if entry.size <= self._entries.maxsize:
            with self._lock:
                self._entries[key] = entry
        return entry
