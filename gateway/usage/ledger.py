"""Writes a front's usage in group commits, and reads reports, both off the event loop."""

import asyncio
import contextlib
import time
from collections import Counter
from pathlib import Path

from gateway import log
from gateway.storage.database import DatabaseThread
from gateway.telemetry.usage import Kind, UsageCounter
from gateway.usage.report import UsageQuery, report
from gateway.usage.table import UsageTable, open_usage
from shared.errors import ErrorCode, RequestError, StartError

# A front that is killed loses what it has counted since its last commit.
COMMIT_SECONDS = 0.5
MAX_REPORTS_PER_KEY = 8


class UsageLedger:
    def __init__(self, path: Path, kept_seconds: float) -> None:
        self.counter = UsageCounter()
        self._path = path
        self._kept_seconds = kept_seconds
        # Each has a connection of its own, so that no commit waits for a report.
        self._writer, self._reader = DatabaseThread("usage"), DatabaseThread("usage reports")
        self._committing: asyncio.Task[None] | None = None
        self._reports: Counter[str] = Counter()  # that have not ended, by who asked
        self._trouble = ""

    async def open(self) -> None:
        """Raises `StartError`, as a server that cannot read it would forget its budgets."""
        try:
            self._table = await self._writer.run(UsageTable, self._path, self._kept_seconds)
            self.counter.confirm(await self._writer.run(self._table.totals, time.time()))
        except RequestError as error:
            raise StartError(f"{self._path}: {error}") from None

    async def close(self) -> None:
        await self.commit()
        await self._writer.run(self._table.close)

    async def keep_committing(self) -> None:
        while True:
            await self.commit()
            await asyncio.sleep(COMMIT_SECONDS)

    async def commit(self) -> None:
        """All that has been counted by now. A caller that is cancelled does not cut it short."""
        if self._committing:
            await asyncio.wait([self._committing])
        self._committing = self._committing or asyncio.create_task(self._write())
        await asyncio.wait([self._committing])

    async def report(self, kind: Kind, query: UsageQuery, asker: str, sees_all: bool) -> bytes:
        if self._reports[asker] >= MAX_REPORTS_PER_KEY:
            message = f"This API key has reached its limit of {MAX_REPORTS_PER_KEY} reports"
            raise RequestError(ErrorCode.RATE_LIMIT_EXCEEDED, f"{message} at a time.")
        self._reports[asker] += 1
        try:
            await self.commit()
            return await self._reader.run(self._read, kind, query, None if sees_all else asker)
        finally:
            self._reports -= Counter([asker])

    def _read(self, kind: Kind, query: UsageQuery, owner: str | None) -> bytes:
        with contextlib.closing(open_usage(self._path)) as database:
            return report(database, kind, query, owner, time.time())

    async def _write(self) -> None:
        try:
            rows = self.counter.collect(now := time.time())
            self.counter.confirm(await self._writer.run(self._table.commit, rows, now))
        except RequestError as error:
            if self._trouble != str(error):
                log.error("Usage waits in memory, as %s cannot be written. %s", self._path, error)
            self._trouble = str(error)
        else:
            if self._trouble:
                lost, self.counter.dropped_rows = self.counter.dropped_rows, 0
                log.warning("Usage is being written again. Rows lost meanwhile: %d", lost)
            self._trouble = ""
        finally:
            self._committing = None
