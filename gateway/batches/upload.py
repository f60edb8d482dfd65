"""A file on its way in. Until it is kept, nothing refers to it."""

import asyncio
from typing import Self

from gateway.batches.input import count_rows
from gateway.storage.files import on_disk
from gateway.storage.schema import File, new_id, now
from gateway.storage.store import Store
from shared.errors import ErrorCode, RequestError


class Upload:
    def __init__(self, store: Store, owner: str, max_bytes: int) -> None:
        self._owner = owner
        self._store = store
        self._max_bytes = max_bytes
        self._id = new_id("file-")
        self._size = 0
        self._is_kept = False

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type | None, error: BaseException | None, _: object) -> None:
        # Only a shutdown cancels, perhaps as the file goes on record. The next start tidies up.
        if not self._is_kept and kind is not asyncio.CancelledError:
            await on_disk(self._store.contents.remove, self._id)

    async def require_room(self, size: int) -> None:
        self._check_size(size)
        await on_disk(self._store.contents.require_room, self._owner, max(0, size))

    def _check_size(self, size: int) -> None:
        if size > self._max_bytes:
            message = f"The file is over {self._max_bytes} bytes long, which is --max-file-bytes."
            raise RequestError(ErrorCode.BODY_TOO_LARGE, message, "file")

    async def write(self, data: bytes) -> None:
        self._check_size(self._size + len(data))
        await on_disk(self._store.contents.write, self._id, self._size, data, owner=self._owner)
        self._size += len(data)

    async def keep(self, name: str, seconds: int) -> File:
        contents = self._store.contents
        await on_disk(contents.sync, self._id, is_new=True)
        rows = await on_disk(count_rows, contents.path(self._id))
        file = File(self._id, self._owner, name, "batch", now(), now() + seconds, self._size, rows)
        await self._store.add_file(file)
        self._is_kept = True
        return file
