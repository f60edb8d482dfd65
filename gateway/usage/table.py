"""The usage ledger's database. A change to its tables is a change of the stored format."""

import json
import sqlite3
from collections import Counter
from pathlib import Path

from gateway.storage.database import open_database
from gateway.telemetry.usage import DAY, HOUR, Rows, Totals, periods_at

# One that has been released is never edited. Fronts share this database while one of them drains,
# so a later entry may only add to it.
USAGE_MIGRATIONS = [
    """
    CREATE TABLE usage (
        hour INTEGER NOT NULL,  -- its start, in Unix time
        owner TEXT NOT NULL,
        key TEXT NOT NULL,
        model TEXT NOT NULL,
        kind TEXT NOT NULL,
        is_bulk INTEGER NOT NULL,
        is_batch INTEGER NOT NULL,
        requests INTEGER NOT NULL,
        input_tokens INTEGER NOT NULL,
        cached_tokens INTEGER NOT NULL,
        output_tokens INTEGER NOT NULL,
        PRIMARY KEY (hour, owner, key, model, kind, is_bulk, is_batch)
    ) WITHOUT ROWID;
    -- For budgets, so that a start does not add up a month of hours.
    CREATE TABLE totals (
        period TEXT NOT NULL,   -- such as 2026-12-29, or 2026-12
        owner TEXT NOT NULL,
        tokens INTEGER NOT NULL,
        PRIMARY KEY (period, owner)
    ) WITHOUT ROWID
    """,
]

_ADD_ROW = """
    INSERT INTO usage VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET
        requests = requests + excluded.requests,
        input_tokens = input_tokens + excluded.input_tokens,
        cached_tokens = cached_tokens + excluded.cached_tokens,
        output_tokens = output_tokens + excluded.output_tokens
"""
_ADD_TOTAL = """
    INSERT INTO totals VALUES (?, ?, ?) ON CONFLICT DO UPDATE SET tokens = tokens + excluded.tokens
"""
_DELETE_OLDEST_DAY = f"""
    DELETE FROM usage WHERE hour < min(?, (SELECT min(hour) FROM usage) + {DAY})
"""


def open_usage(path: Path) -> sqlite3.Connection:
    return open_database(path, USAGE_MIGRATIONS, "usage records")


def read_totals(database: sqlite3.Connection, now: float) -> Totals:
    """As one row, since fetching each of thousands would take the GIL again."""
    query = "SELECT json_group_object(owner, tokens) FROM totals WHERE period = ?"
    totals: Totals = Counter()
    for period in periods_at(now):
        by_owner = json.loads(database.execute(query, [period]).fetchone()[0])
        totals.update({(period, owner): tokens for owner, tokens in by_owner.items()})
    return totals


class UsageTable:
    def __init__(self, path: Path, kept_seconds: float) -> None:
        self._db = open_usage(path)
        self._kept_seconds = kept_seconds
        self._totals_read_at: tuple[int, int] | None = None
        self._swept_until = 0

    def close(self) -> None:
        self._db.close()

    def totals(self, now: float) -> Totals:
        return read_totals(self._db, now)

    def commit(self, rows: Rows, now: float) -> Totals | None:
        """Gives the current totals if another process has written, or a new day has begun."""
        totals = None
        limit = int(now - self._kept_seconds) // HOUR * HOUR
        with self._db as db:
            self._add(rows)
            # A day at a time, so that a shorter --usage-days holds up no other commit.
            is_swept = limit == self._swept_until or not self._sweep(limit, now)
            version = db.execute("PRAGMA data_version").fetchone()[0], int(now) // DAY
            if version != self._totals_read_at:
                totals = read_totals(db, now)
        self._totals_read_at = version
        self._swept_until = limit if is_swept else self._swept_until
        return totals

    def _add(self, rows: Rows) -> None:
        usage, totals = [], []
        for (hour, labels), counts in rows.items():
            tokens = counts.input_tokens, counts.cached_tokens, counts.output_tokens
            usage.append((hour, *labels, counts.requests, *tokens))
            totals += [(period, labels.owner, counts.tokens) for period in periods_at(hour)]
        if rows:
            self._db.executemany(_ADD_ROW, usage)
            self._db.executemany(_ADD_TOTAL, totals)

    def _sweep(self, limit: int, now: float) -> int:
        self._db.execute("DELETE FROM totals WHERE period < ?", [periods_at(now - DAY)[1]])
        return self._db.execute(_DELETE_OLDEST_DAY, [limit]).rowcount
