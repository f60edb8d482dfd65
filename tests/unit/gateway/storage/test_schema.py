"""Moving a store from one format to the next."""

import asyncio
import contextlib
import sqlite3

import pytest

from gateway.storage import schema
from gateway.storage.schema import File
from gateway.storage.store import DATABASE, Store
from shared.errors import RequestError

FILE = File("file-a", "me", "a", "batch", 1, None, 0, 0)


def test_a_migration_is_made_once_and_whole_or_not_at_all(tmp_path, monkeypatch):
    async def use(later, work):
        monkeypatch.setattr("gateway.storage.store.MIGRATIONS", [*released, *later])
        await (store := Store(tmp_path, 100, lambda: 1)).open()
        try:
            return await work(store)
        finally:
            await store.close()

    def file_after(*later):
        return asyncio.run(use(later, lambda store: store.file("me", "file-a")))

    released, rename = schema.MIGRATIONS, "UPDATE files SET name = name || '!'"
    asyncio.run(use([], lambda store: store.add_file(FILE)))
    with pytest.raises(RequestError, match="no such table"):
        file_after(f"{rename}; DROP TABLE none")
    assert file_after() == FILE
    assert [file_after(rename).name for _ in range(2)] == ["a!", "a!"]
    with contextlib.closing(sqlite3.connect(tmp_path / DATABASE)) as database:
        assert database.execute("PRAGMA journal_mode").fetchone() == ("wal",)
