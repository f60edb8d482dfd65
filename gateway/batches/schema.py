"""Opens the database, and brings it to this release's version."""

import contextlib
import sqlite3
from pathlib import Path

from shared.errors import ErrorCode, RequestError

# Entry n takes version n to n + 1. One that has been released is never edited.
MIGRATIONS = [
    """
    CREATE TABLE files (
        id TEXT PRIMARY KEY,
        owner TEXT NOT NULL,
        name TEXT NOT NULL,
        purpose TEXT NOT NULL,
        created_at INTEGER NOT NULL,
        expires_at INTEGER,
        bytes INTEGER NOT NULL,
        rows INTEGER NOT NULL
    );
    CREATE INDEX files_by_owner ON files (owner, id);
    CREATE INDEX files_by_expiry ON files (expires_at);
    CREATE TABLE batches (
        id TEXT PRIMARY KEY,
        owner TEXT NOT NULL,
        input_file_id TEXT NOT NULL,
        kept_until INTEGER,
        record TEXT NOT NULL
    );
    CREATE INDEX batches_by_owner ON batches (owner, id);
    CREATE INDEX batches_by_end ON batches (kept_until, input_file_id);
    """,
]


def open_database(path: Path) -> sqlite3.Connection:
    version = _version_of(path)
    if version > len(MIGRATIONS):
        raise RequestError(
            ErrorCode.STORAGE_UNAVAILABLE,
            f"The stored batches have format {version}, and this Headrace reads up to "
            f"{len(MIGRATIONS)}. Upgrade it, or use another --state-dir.",
        )
    database = sqlite3.connect(path)
    try:
        database.execute("PRAGMA journal_mode = WAL")
        database.execute("PRAGMA synchronous = FULL")  # a counted row outlasts a power cut
        database.execute("PRAGMA fullfsync = ON")  # also on macOS
        for number, script in enumerate(MIGRATIONS[version:], version + 1):
            database.executescript(f"BEGIN; {script}; PRAGMA user_version = {number}; COMMIT")
    except sqlite3.Error:
        database.close()
        raise
    return database


def _version_of(path: Path) -> int:
    if not path.exists():
        return 0
    # A connection that can write would fold the log into a newer release's file as it closed.
    uri = f"{path.absolute().as_uri()}?mode=ro"
    with contextlib.closing(sqlite3.connect(uri, uri=True)) as database:
        return int(database.execute("PRAGMA user_version").fetchone()[0])
