"""The contents of files, as plain files in one folder of bounded size."""

import contextlib
import errno
import os
import shutil
import sqlite3
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from shared.errors import ErrorCode, Failure, RequestError

# For the database, without which nothing could be cancelled or deleted.
BYTES_LEFT_FREE = 16 * 2**20

_DISK_FULL = Failure(ErrorCode.STORAGE_FULL, "The server's disk is full.")
_NO_SPACE = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}


def damaged(file_id: str) -> RequestError:
    message = f"{file_id} has been removed or shortened on the server's disk."
    return RequestError(ErrorCode.STORAGE_DAMAGED, message)


@contextlib.contextmanager
def disk_faults() -> Iterator[None]:
    """Turns what can go wrong with a disk into a refusal."""
    try:
        yield
    except (OSError, sqlite3.DatabaseError) as error:
        if isinstance(error, FileNotFoundError) and Path(error.filename).match("file-*"):
            raise damaged(Path(error.filename).name) from None
        if isinstance(error, OSError):
            is_full, cause = error.errno in _NO_SPACE, error.strerror
        else:
            is_full, cause = getattr(error, "sqlite_errorname", "") == "SQLITE_FULL", str(error)
        if is_full:
            raise RequestError.of(_DISK_FULL) from None
        message = f"The server cannot use its storage: {cause}."
        raise RequestError(ErrorCode.STORAGE_UNAVAILABLE, message) from None


class Shelf:
    """Any thread may use it, but only one at a time for each file."""

    def __init__(self, folder: Path, max_bytes: int) -> None:
        folder.mkdir(exist_ok=True)
        self._folder = folder
        self._max_bytes = max_bytes
        self._sizes: dict[str, int] = {}
        self._used = 0
        self._lock = threading.Lock()

    def tidy(self, sizes: dict[str, int]) -> None:
        """Keep only what is on record. The rest was being written when a server stopped."""
        self._sizes, self._used = dict(sizes), sum(sizes.values())
        for path in self._folder.glob("file-*"):
            self.cut(path.name, sizes.get(path.name))

    def path(self, file_id: str) -> Path:
        return self._folder / file_id

    def require_room(self, size: int) -> None:
        if self._used + size > self._max_bytes:
            raise RequestError(
                ErrorCode.STORAGE_FULL,
                f"The server's storage is full: its limit is {self._max_bytes} bytes. "
                "Delete some files, or raise --max-storage-bytes.",
            )

    def write(self, file_id: str, offset: int, data: bytes) -> None:
        """Replace whatever follows `offset`, so that a write can be tried again."""
        if shutil.disk_usage(self._folder).free < len(data) + BYTES_LEFT_FREE:
            raise RequestError.of(_DISK_FULL)
        self._resize(file_id, offset + len(data))
        if not offset:
            self.path(file_id).touch()
        with self.open(file_id, offset, offset) as file:
            file.write(data)
            file.truncate()

    def open(self, file_id: str, offset: int, least_size: int) -> BinaryIO:
        file = self.path(file_id).open("r+b")
        if file.seek(0, os.SEEK_END) < least_size:
            file.close()
            raise damaged(file_id)
        file.seek(offset)
        return file

    def cut(self, file_id: str, size: int | None) -> None:
        """To the size that is on record, if there is one. A failed write may have left more."""
        if size is None:
            self.remove(file_id)
            return
        if (path := self.path(file_id)).exists() and path.stat().st_size > size:
            os.truncate(path, size)
        self._resize(file_id, size)

    def sync(self, file_id: str, is_new: bool) -> None:
        for path in (self.path(file_id), self._folder)[: 1 + is_new]:
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def remove(self, file_id: str) -> None:
        self.path(file_id).unlink(missing_ok=True)
        with self._lock:
            self._used -= self._sizes.pop(file_id, 0)

    def _resize(self, file_id: str, size: int) -> None:
        with self._lock:
            growth = size - self._sizes.get(file_id, 0)
            if growth > 0:
                self.require_room(growth)
            self._sizes[file_id] = size
            self._used += growth
