"""Moving a store from one format to the next."""

import contextlib
import sqlite3

import pytest

from gateway.batches import schema
from gateway.batches.records import File
from gateway.batches.store import DATABASE, Store

FILE = File("file-a", "me", "a", "batch", 1, None, 0, 0)


def test_a_migration_is_made_once_and_whole_or_not_at_all(tmp_path, monkeypatch):
    def open_with(*later):
        monkeypatch.setattr(schema, "MIGRATIONS", [*released, *later])
        return contextlib.closing(Store(tmp_path, 100))

    released, rename = schema.MIGRATIONS, "UPDATE files SET name = name || '!'"
    with open_with() as store:
        store.add_file(FILE)
    with pytest.raises(sqlite3.OperationalError):
        open_with(f"{rename}; DROP TABLE none")
    with open_with() as store:
        assert store.file("me", "file-a") == FILE
    for _ in range(2):
        with open_with(rename) as store:
            assert store.file("me", "file-a").name == "a!"
    with contextlib.closing(sqlite3.connect(tmp_path / DATABASE)) as database:
        assert database.execute("PRAGMA journal_mode").fetchone() == ("wal",)
