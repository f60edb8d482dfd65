"""Holds the store against other servers, and keeps its work off the event loop."""

import asyncio
import contextlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

from filelock import FileLock, Timeout

from gateway.batches.shelf import Shelf, disk_faults
from gateway.batches.store import DATABASE, Store
from shared.errors import ErrorCode, RequestError

P = ParamSpec("P")
T = TypeVar("T")

# A server that starts holds the lock for a moment, to see whether there is work for it.
LOCK_WAIT_SECONDS = 2


class Storage:
    def __init__(self, folder: Path, max_bytes: int, tenants: int) -> None:
        self.folder = folder
        self._limits = max_bytes, tenants
        self._thread = ThreadPoolExecutor(1, "store")
        self._held = contextlib.ExitStack()
        self._store: Store | None = None

    @property
    def shelf(self) -> Shelf:
        assert self._store
        return self._store.shelf

    async def exists(self) -> bool:
        return await self._on_thread((self.folder / DATABASE).exists)

    async def open(self) -> None:
        await self._on_thread(self._open)

    async def close(self) -> None:
        await self._on_thread(self._held.close)

    async def call(
        self, method: Callable[Concatenate[Store, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Calls run in the order that they are made."""
        store = self._store
        assert store
        return await self._on_thread(lambda: method(store, *args, **kwargs))

    async def _on_thread(self, work: Callable[[], T]) -> T:
        with disk_faults():
            return await asyncio.get_running_loop().run_in_executor(self._thread, work)

    def _open(self) -> None:
        self._held.close()
        with contextlib.ExitStack() as stack:
            try:
                self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                stack.enter_context(FileLock(self.folder / "lock", LOCK_WAIT_SECONDS))
            except Timeout:
                message = "Another server holds the stored batches. Use another --state-dir."
                raise RequestError(ErrorCode.STORAGE_UNAVAILABLE, message) from None
            self._store = Store(self.folder, *self._limits)
            stack.callback(self._store.close)
            self._held = stack.pop_all()


async def on_disk(work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """For the contents of files, which need not wait for the store's own thread."""
    with disk_faults():
        return await asyncio.to_thread(work, *args, **kwargs)
