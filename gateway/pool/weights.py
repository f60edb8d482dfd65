"""Notices when the weights in a local folder are replaced."""

import contextlib
import hashlib
from pathlib import Path

from shared.settings import EngineSettings

_SUFFIXES = {".safetensors", ".bin", ".gguf", ".pt", ".pth"}


def stamp_weights(engine: EngineSettings) -> str:
    """Reading the files would take minutes, so their sizes and times stand for them."""
    facts = []
    for source in map(Path, (engine.model, *engine.adapters.values())):
        with contextlib.suppress(OSError):  # a name on the hub, or a file that has just gone
            for file in sorted(source.iterdir()) if source.is_dir() else [source]:
                if file.suffix in _SUFFIXES:
                    status = file.stat()
                    facts.append((file.name, status.st_size, status.st_mtime_ns))
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
