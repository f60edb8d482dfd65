"""Tells whether the weights in two local folders, or in one at two times, are the same."""

import contextlib
import hashlib
import os
from collections.abc import Callable
from pathlib import Path

from shared.settings import EngineSettings

SAMPLES_PER_FILE = 256
SAMPLE_BYTES = 4096

_SUFFIXES = {".safetensors", ".bin", ".gguf", ".pt", ".pth"}


def stamp_weights(engine: EngineSettings) -> str:
    """Reading the files would take minutes, so their sizes and times stand for them."""
    return _digest(engine, lambda file: file.stat().st_mtime_ns)


def sample_weights(engine: EngineSettings) -> str:
    """Copies on two machines differ in their times, so samples of the files stand for them."""
    return _digest(engine, _sample)


def _digest(engine: EngineSettings, describe: Callable[[Path], object]) -> str:
    facts = []
    for source in map(Path, (engine.model, *engine.adapters.values())):
        with contextlib.suppress(OSError):  # a name on the hub, or a file that has just gone
            for file in sorted(source.iterdir()) if source.is_dir() else [source]:
                if file.suffix in _SUFFIXES:
                    facts.append((file.name, file.stat().st_size, describe(file)))
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def _sample(file: Path) -> bytes:
    size, digest = file.stat().st_size, hashlib.sha256()
    with file.open("rb") as opened:
        for offset in range(0, size, max(SAMPLE_BYTES, size // SAMPLES_PER_FILE)):
            digest.update(os.pread(opened.fileno(), SAMPLE_BYTES, offset))
    return digest.digest()
