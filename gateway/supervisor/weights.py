"""Tells whether the weights in two local folders, or in one at two times, are the same."""

import contextlib
import hashlib
from collections.abc import Callable, Iterable, Set
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

HASHING_THREADS = 4
PIECE_BYTES = 2**22

WEIGHTS = frozenset({".safetensors", ".bin", ".gguf", ".pt", ".pth"})
_CONFIGS = {"config.json", "adapter_config.json"}

# For each file, what it looked like when it was last read, and its hash.
_hashes: dict[Path, tuple[object, bytes]] = {}


def stamp_weights(engine: dict[str, Any], suffixes: Set[str] = WEIGHTS) -> str:
    """On one machine, the files' sizes and times can stand for them."""
    facts = []
    for name, file in _files(engine, suffixes).items():
        with contextlib.suppress(OSError):  # it has just gone
            status = file.stat()
            facts.append((name, status.st_size, status.st_mtime_ns))
    return _digest(facts)


def hash_weights(engine: dict[str, Any], should_stop: Callable[[], bool]) -> str:
    """Copies on two machines differ in their times, so every byte is read, once."""
    files = _files(engine, WEIGHTS)
    with ThreadPoolExecutor(HASHING_THREADS) as threads:
        hashes = threads.map(lambda file: _hash(file, should_stop), files.values())
        return _digest(zip(files, hashes, strict=True))


def _files(engine: dict[str, Any], suffixes: Set[str]) -> dict[tuple[str, str], Path]:
    """By adapter and name. A name on the hub has none."""
    files = {}
    for adapter, name in {"": engine["model"], **engine["adapters"]}.items():
        source = Path(name)
        with contextlib.suppress(OSError):
            # sentence-transformers keeps its later layers in numbered folders.
            listed = [*source.glob("*"), *source.glob("[0-9]*_*/*")] if source.is_dir() else []
            for file in listed or filter(Path.is_file, [source]):
                if file.suffix in suffixes or file.name in _CONFIGS:
                    files[adapter, str(file.relative_to(source))] = file
    return dict(sorted(files.items()))


def _hash(file: Path, should_stop: Callable[[], bool]) -> bytes:
    try:
        status = file.stat()
        look = status.st_ino, status.st_size, status.st_ctime_ns
        if file not in _hashes or _hashes[file][0] != look:
            digest = hashlib.sha256()
            with file.open("rb") as opened:
                while piece := opened.read(PIECE_BYTES):
                    if should_stop():
                        return b""
                    digest.update(piece)
            _hashes[file] = look, digest.digest()
    except OSError:  # the engine will say what is wrong with it
        return b""
    return _hashes[file][1]


def _digest(facts: Iterable[object]) -> str:
    return hashlib.sha256(repr(list(facts)).encode()).hexdigest()[:32]
