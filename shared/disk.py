"""Makes written data outlast a power cut."""

import fcntl
import os
from pathlib import Path


def sync_to_disk(path: Path) -> None:
    """A file's bytes, or a folder's names."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        if full_sync := getattr(fcntl, "F_FULLFSYNC", None):
            fcntl.fcntl(descriptor, full_sync)  # on macOS, fsync stops at the drive's cache
        else:
            os.fsync(descriptor)
    finally:
        os.close(descriptor)
