"""Opens a SQLite database in the current format, and keeps its work off the event loop."""

import asyncio
import contextlib
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import ParamSpec, TypeVar

from gateway.storage.files import disk_faults
from shared.errors import ErrorCode, RequestError

# Two fronts write to a database for a while after a reload, and one of them may be frozen.
BUSY_SECONDS = 30

P = ParamSpec("P")
T = TypeVar("T")


class DatabaseThread:
    """Calls run in the order that they are made. A fault of the disk becomes a `RequestError`."""

    def __init__(self, name: str) -> None:
        self._executor = ThreadPoolExecutor(1, name)

    async def run(self, work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        with disk_faults():
            return await asyncio.wrap_future(self._executor.submit(work, *args, **kwargs))


def open_database(path: Path, migrations: list[str], contents: str) -> sqlite3.Connection:
    """Entry n of `migrations` takes format n to n + 1."""
    version = _version_of(path)
    if version > len(migrations):
        raise RequestError(
            ErrorCode.STORAGE_UNAVAILABLE,
            f"The {contents} have format {version}, and this Headrace reads up to "
            f"{len(migrations)}. Upgrade it, or use another --state-dir.",
        )
    database = sqlite3.connect(path, timeout=BUSY_SECONDS)
    try:
        database.execute("PRAGMA journal_mode = WAL")
        database.execute("PRAGMA synchronous = FULL")  # a counted row outlasts a power cut
        database.execute("PRAGMA fullfsync = ON")  # also on macOS
        for number, script in enumerate(migrations[version:], version + 1):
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
