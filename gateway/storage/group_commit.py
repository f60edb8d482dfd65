"""Runs the queries on request records off the event loop. All that wait share one commit."""

import asyncio
import contextlib
import sqlite3
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from gateway import log
from gateway.storage.database import DatabaseThread, open_database
from gateway.storage.record_schema import RECORD_MIGRATIONS
from gateway.storage.record_table import NoRoomError, RecordLimits, RecordTable
from shared.errors import RequestError

T = TypeVar("T")

_EMPTY_THE_LOG = "PRAGMA wal_checkpoint(TRUNCATE)"

_Query = Callable[[RecordTable], Any]


class GroupCommit:
    """It needs no limit of its own: a request has at most one query waiting, and one entry."""

    def __init__(self, path: Path, front: int, limits: RecordLimits) -> None:
        self._arguments = path, front, limits
        self._thread = DatabaseThread("records")
        self._queries: list[_Query] = []
        self._entries: list[tuple[str, int, bytes]] = []
        self._futures: list[asyncio.Future[Any]] = []
        self._of_entries: list[asyncio.Future[None]] = []
        self._last_trouble = ""
        self._committing: asyncio.Task[None] | None = None

    async def open(self) -> None:
        await self._thread.run(self._open)

    async def close(self) -> None:
        if self._committing:
            await asyncio.wait([self._committing])
        await self._thread.run(self._database.close)

    def run(self, query: Callable[[RecordTable], T]) -> asyncio.Future[T]:
        """The result comes after the commit. The query runs even if nobody waits for it."""
        self._queries.append(query)
        return self._wait_in(self._futures)

    def append(self, record: str, number: int, entry: bytes) -> asyncio.Future[None]:
        self._entries.append((record, number, entry))
        return self._wait_in(self._of_entries)

    async def erase_deleted(self) -> None:
        """Until now, what has been deleted could still be read from SQLite's log of changes."""
        if self._table.has_deleted:
            self._table.has_deleted = False
            # Until its row has been fetched, the statement would be in the way of the next commit.
            await self._thread.run(lambda: self._database.execute(_EMPTY_THE_LOG).fetchall())

    def _wait_in(self, futures: list[asyncio.Future[Any]]) -> asyncio.Future[Any]:
        futures.append(future := asyncio.get_running_loop().create_future())
        self._committing = self._committing or asyncio.create_task(self._keep_committing())
        return future

    async def _keep_committing(self) -> None:
        while futures := [*self._futures, *self._of_entries]:
            queries, entries = self._queries, self._entries
            self._queries, self._entries, self._futures, self._of_entries = [], [], [], []
            try:
                results = await self._thread.run(self._commit, queries, entries)
            except Exception as error:
                results = [error] * len(futures)
                if str(error) != self._last_trouble:
                    log.error("Request records cannot be written: %s", error)
                self._last_trouble = str(error)
            for future, result in zip(futures, results, strict=True):
                if not future.cancelled():
                    (future.set_exception if isinstance(result, Exception) else future.set_result)(
                        result
                    )
        self._committing = None

    def _open(self) -> None:
        self._database = open_database(self._arguments[0], RECORD_MIGRATIONS, "request records")
        self._database.isolation_level = None
        self._database.execute("PRAGMA foreign_keys = ON")
        self._database.execute("PRAGMA secure_delete = ON")
        self._database.execute("PRAGMA temp_store = MEMORY")
        self._table = RecordTable(self._database, *self._arguments)

    def _commit(self, queries: list[_Query], entries: list[tuple[str, int, bytes]]) -> list[Any]:
        results: list[Any] = []
        try:
            self._database.execute("BEGIN IMMEDIATE")
            self._table.append(entries)
            for query in queries:
                try:
                    results.append(query(self._table))
                except (NoRoomError, RequestError) as refusal:
                    results.append(refusal)
            self._database.execute("COMMIT")
        except Exception:
            with contextlib.suppress(sqlite3.Error):
                self._database.rollback()
            raise
        return results + [None] * len(entries)
