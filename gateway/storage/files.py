"""The contents of files, as plain files in one folder of bounded size."""

import asyncio
import contextlib
import errno
import os
import shutil
import sqlite3
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, ParamSpec, TypeVar

from gateway.quota import KeyCount, Quota
from shared.disk import sync_to_disk
from shared.errors import ErrorCode, Failure, RequestError

# For the database, without which nothing could be cancelled or deleted.
BYTES_LEFT_FREE = 16 * 2**20

P = ParamSpec("P")
T = TypeVar("T")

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


class FileStore:
    """Any thread may use it, but only one at a time for each file."""

    def __init__(self, folder: Path, max_bytes: int, tenants: KeyCount) -> None:
        folder.mkdir(exist_ok=True)
        self._folder = folder
        self._quota = Quota(max_bytes, tenants)
        self._files: dict[str, tuple[str, int]] = {}  # the owner and the size
        self._lock = threading.RLock()

    def tidy(self, files: list[tuple[str, str, int]]) -> None:
        """Keep these ids, owners and sizes. The rest was being written when a server stopped."""
        for file_id, owner, size in files:
            self._files[file_id] = owner, size
            self._quota.add(owner, size)
        for path in self._folder.glob("file-*"):
            self.cut(path.name, self._files[path.name][1] if path.name in self._files else None)

    def path(self, file_id: str) -> Path:
        return self._folder / file_id

    def require_room(self, owner: str, size: int) -> None:
        """A disk that is smaller than the limit is shared by the same rule."""
        free, quota = shutil.disk_usage(self._folder).free - BYTES_LEFT_FREE, self._quota
        with self._lock:
            if not quota.has_room(owner, size):
                raise RequestError(
                    ErrorCode.STORAGE_FULL,
                    "There is no room for this in the key's share of the server's storage: "
                    f"the limit is {quota.limit} bytes in all, and the key holds "
                    f"{quota.held[owner]}. Delete some files, or raise --max-storage-bytes.",
                )
            if size > free or not quota.has_room(owner, size, min(quota.limit, quota.total + free)):
                raise RequestError.of(_DISK_FULL)

    def write(self, file_id: str, offset: int, data: bytes, *, owner: str) -> None:
        """Replace whatever follows `offset`, so that a write can be tried again."""
        with self._lock:
            _, size = self._files.setdefault(file_id, (owner, 0))
            if (growth := offset + len(data) - size) > 0:
                self.require_room(owner, growth)
            self._resize(file_id, size + growth)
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
            sync_to_disk(path)

    def remove(self, file_id: str) -> None:
        self.path(file_id).unlink(missing_ok=True)
        self._resize(file_id, 0)
        self._files.pop(file_id, None)

    def _resize(self, file_id: str, size: int) -> None:
        with self._lock:
            if file_id in self._files:
                owner, before = self._files[file_id]
                self._files[file_id] = owner, size
                self._quota.add(owner, size - before)


async def on_disk(work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """For the contents of files, which need not wait for the store's own thread."""
    with disk_faults():
        return await asyncio.to_thread(work, *args, **kwargs)
