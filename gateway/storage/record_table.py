"""Every query on request records. They run on one thread, inside a group commit.

A record lasts while it runs, may be retried, is a stored response, or has a turn that a later
response continues.
"""

import contextlib
import json
import shutil
import sqlite3
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from gateway.quota import KeyCount, Quota
from gateway.storage.files import BYTES_LEFT_FREE
from gateway.storage.record_schema import About, NewRecord, Part, Row
from shared.errors import ErrorCode, RequestError

# What a record and an entry are taken to cost beside their contents.
RECORD_BYTES, ENTRY_BYTES = 4096, 48
# Within this time a reader in another front has read a failure, or said that it is still there.
GRACE_SECONDS = 3
ENTRIES_PER_STATEMENT = 256
PAGE_BYTES = 2**20
EXPIRIES_PER_SWEEP = 2000

_HAS_A_USE = "coalesce(retry_until, kept_until) NOT NULL"
_LISTED = "(SELECT value FROM json_each(?))"
_ROW = "SELECT id, owner, about, front NOT NULL, resumes, retry_key FROM records"
# The request is already counted toward --max-request-bytes, as is its prompt while it runs.
_MEASURE = f"""
    UPDATE records SET size = {RECORD_BYTES}
        + (SELECT total(length(data)) FROM parts WHERE record = id AND name != 'request'
            AND (name != 'prepared' OR retry_key NOT NULL))
        + (SELECT total(length(data) + {ENTRY_BYTES}) FROM entries WHERE record = id)
    WHERE id = ?
"""


class RecordLimits(NamedTuple):
    max_bytes: int
    tenants: KeyCount
    retry_seconds: float
    kept_seconds: float


class NoRoomError(Exception):
    def __init__(self, can_never_fit: bool, most: int) -> None:
        self.can_never_fit, self.most = can_never_fit, most


class RecordTable:
    def __init__(
        self, database: sqlite3.Connection, path: Path, front: int, limits: RecordLimits
    ) -> None:
        self.has_deleted = False  # since the log of changes was last emptied
        self._run = database.execute
        self._folder = path.parent
        self._front = front
        self._limits = limits

    # Reading.

    def by_retry_key(self, owner: str, key: str) -> Row | None:
        where = "owner = ? AND retry_key = ? AND (front NOT NULL OR retry_until > ?)"
        return self._row(where, [owner, key, time.time()], [Part.PREPARED])

    def stored(self, owner: str | None, record: str, parts: list[Part]) -> Row | None:
        """An `owner` of None is any."""
        return self._row(
            "owner = coalesce(?, owner) AND id = ? AND kept_until > ?",
            [owner, record, time.time()],
            parts,
        )

    def is_running(self, record: str) -> bool:
        return bool(self._run("SELECT 1 FROM records WHERE id = ? AND front", [record]).fetchone())

    def entries(self, record: str, first: int) -> list[bytes] | None:
        """About a page of them. None if no more will ever come."""
        found, size = [], 0
        query = "SELECT data FROM entries WHERE record = ? AND number >= ? ORDER BY number"
        with contextlib.closing(self._run(query, [record, first])) as rows:
            for (data,) in rows:
                found.append(data)
                if (size := size + len(data)) > PAGE_BYTES:
                    break
        return found if found or self.is_running(record) else None

    def turns(self, record: str) -> list[tuple[bytes, bytes | None]]:
        """The input and the output of it and of each that it continues, oldest first."""
        query = """
            WITH RECURSIVE chain(id, depth) AS (
                SELECT ?, 0 UNION ALL
                SELECT parent, depth + 1 FROM chain JOIN records USING (id) WHERE parent NOT NULL
            )
            SELECT input.data, output.data FROM chain
            JOIN parts AS input ON input.record = id AND input.name = 'input'
            LEFT JOIN parts AS output ON output.record = id AND output.name = 'output'
            ORDER BY depth DESC
        """
        return self._run(query, [record]).fetchall()

    # Writing.

    def insert(self, new: NewRecord) -> bool:
        """False if another record has its retry key. Raises `NoRoomError`."""
        now, limits = time.time(), self._limits
        if new.retry_key:
            if self.by_retry_key(new.owner, new.retry_key):
                return False
            query = "UPDATE records SET retry_key = NULL WHERE owner = ? AND retry_key = ?"
            self._run(query, [new.owner, new.retry_key])
        retry_until = now + limits.retry_seconds + GRACE_SECONDS if new.retry_key else None
        kept_until = now + limits.kept_seconds if Part.HEAD in new.parts else None
        about = msgspec.msgpack.encode(new.about)
        with self._within_share(new.id):
            try:
                self._run(
                    "INSERT INTO records VALUES (?, ?, ?, 0, ?, 0, ?, ?, ?, 0, ?, ?)",
                    [
                        new.id,
                        new.owner,
                        about,
                        self._front,
                        new.retry_key,
                        retry_until,
                        kept_until,
                        now,
                        new.parent,
                    ],
                )
            except sqlite3.IntegrityError:
                message = "The response of `previous_response_id` has just been deleted."
                raise RequestError(ErrorCode.NOT_FOUND, message, "previous_response_id") from None
            self._put(new.id, new.parts)
            self._run(_MEASURE, [new.id])
        return True

    def append(self, entries: list[tuple[str, int, bytes]]) -> None:
        """In few statements, as after each the thread must wait for the GIL."""
        for start in range(0, len(entries), ENTRIES_PER_STATEMENT):
            some = entries[start : start + ENTRIES_PER_STATEMENT]
            marks = ", ".join(["(?, ?, ?)"] * len(some))
            self._run(f"INSERT INTO entries VALUES {marks}", [v for entry in some for v in entry])

    def reserve(self, record: str, size: int) -> None:
        """Raises `NoRoomError`."""
        with self._within_share(record):
            self._run("UPDATE records SET size = size + ? WHERE id = ?", [size, record])

    def drop_answer(self, record: str) -> None:
        """It can then be neither retried nor resumed."""
        self._run("UPDATE records SET retry_key = NULL WHERE id = ?", [record])
        self._remove(record, [Part.REQUEST, Part.PREPARED], with_entries=True)
        self._run(_MEASURE, [record])

    def end(
        self,
        record: str,
        last: tuple[int, bytes] | None,
        parts: dict[Part, bytes],
        *,
        has_failed: bool,
        needs_room: bool = True,
    ) -> None:
        """A failure is not kept for a retry, which then gets a new try. Raises `NoRoomError`."""
        row = self._row("id = ?", [record], [])
        assert row
        now, seconds = time.time(), self._limits.retry_seconds
        may_be_retried = bool(row.retry_key) and not has_failed
        is_unread = may_be_retried or row.about.is_background
        retry_until = now + (seconds if may_be_retried else GRACE_SECONDS)
        with self._within_share(record) if needs_room else contextlib.nullcontext():
            self._remove(record, [Part.REQUEST], with_entries=False)
            if last:
                self.append([(record, *last)])
            self._put(record, parts)
            self._run(
                "UPDATE records SET retry_key = ?, evictable_at = ?, "
                "retry_until = CASE WHEN ? THEN max(retry_until, ?) WHEN ? THEN ? END WHERE id = ?",
                [
                    *(row.retry_key if may_be_retried else None, now + seconds * is_unread),
                    *(may_be_retried, retry_until, bool(row.retry_key), retry_until, record),
                ],
            )
            if not row.retry_key:
                self._remove(record, [Part.PREPARED], with_entries=not row.about.keeps_entries)
            self._run(_MEASURE, [record])
        self._run("UPDATE records SET front = NULL WHERE id = ?", [record])
        self._release(record)

    def note_read(self, record: str, has_all: bool) -> None:
        """Its last reader has left. One that was read to its end is the first to be evicted."""
        now = time.time()
        self._run(
            "UPDATE records SET used_at = ?, evictable_at = evictable_at * NOT ?, retry_until = "
            "CASE WHEN retry_key NOT NULL THEN ? ELSE retry_until END WHERE id = ?",
            [now, has_all, now + self._limits.retry_seconds, record],
        )

    def delete(self, record: str) -> None:
        unused = "kept_until = NULL, retry_key = NULL, retry_until = NULL"
        self._run(f"UPDATE records SET {unused} WHERE id = ?", [record])
        self._release(record)

    def adopt(self, live_fronts: list[int]) -> list[Row]:
        """Take over the records of fronts that have gone."""
        query = f"SELECT id FROM records WHERE front NOT NULL AND front NOT IN {_LISTED}"
        orphans = [record for (record,) in self._run(query, [json.dumps(live_fronts)]).fetchall()]
        for record in orphans:
            query = "UPDATE records SET front = ?, resumes = resumes + 1 WHERE id = ?"
            self._run(query, [self._front, record])
            self._run(_MEASURE, [record])
        parts = [Part.REQUEST, Part.PREPARED, Part.HEAD]
        return list(filter(None, [self._row("id = ?", [record], parts) for record in orphans]))

    def sweep(self, being_read: Collection[str]) -> list[str]:
        """Remove what has expired. Gives this front's running records that nobody can retry now."""
        now = time.time()
        if being_read:
            self._run(
                "UPDATE records SET retry_until = ? "
                f"WHERE id IN {_LISTED} AND retry_until NOT NULL",
                [now + self._limits.retry_seconds + GRACE_SECONDS, json.dumps(list(being_read))],
            )
        query = (
            f"SELECT id FROM records WHERE {{}} <= ? AND +front IS NULL LIMIT {EXPIRIES_PER_SWEEP}"
        )
        for (record,) in self._run(query.format("kept_until"), [now]).fetchall():
            self.delete(record)
        for (record,) in self._run(query.format("retry_until"), [now]).fetchall():
            self._end_retries(record)
        query = "SELECT id FROM records WHERE front = ? AND retry_until <= ?"
        return [record for (record,) in self._run(query, [self._front, now])]

    def _end_retries(self, record: str) -> None:
        if row := self._row("id = ?", [record], []):
            query = "UPDATE records SET retry_key = NULL, retry_until = NULL WHERE id = ?"
            self._run(query, [record])
            self._remove(record, [Part.PREPARED], with_entries=not row.about.keeps_entries)
            self._run(_MEASURE, [record])
            self._release(record)

    def _release(self, record: str | None) -> None:
        """Remove all of it that has no further use, and then do so for the turns before it."""
        while record:
            query = (
                f"SELECT parent FROM records WHERE id = ? AND front IS NULL AND NOT {_HAS_A_USE}"
            )
            if (unused := self._run(query, [record]).fetchone()) is None:
                return
            self.has_deleted = True
            if self._run("SELECT 1 FROM records WHERE parent = ?", [record]).fetchone():
                self._remove(record, [Part.PREPARED, Part.HEAD, Part.RESPONSE], with_entries=True)
                self._run(_MEASURE, [record])
                return
            self._run("DELETE FROM records WHERE id = ?", [record])
            [record] = unused

    @contextlib.contextmanager
    def _within_share(self, record: str) -> Iterator[None]:
        """Evicts others to make room for what the block adds to a record, or undoes it all."""
        self._run("SAVEPOINT growing")
        try:
            yield
            self._make_room(record)
        except (NoRoomError, RequestError):
            self._run("ROLLBACK TO growing")
            raise

    def _make_room(self, record: str) -> None:
        owner, size = self._run("SELECT owner, size FROM records WHERE id = ?", [record]).fetchone()
        while not (quota := self._quota()).has_room(owner, 0):
            victim = None if size > quota.most_for_one() else self._next_to_evict(owner, quota)
            if victim is None:
                raise NoRoomError(size > quota.most_for_one(), quota.most_for_one())
            self.delete(victim)

    def _quota(self) -> Quota:
        """A disk that is smaller than the limit is shared by the same rule."""
        quota = Quota(self._limits.max_bytes, self._limits.tenants)
        for owner, size in self._run("SELECT owner, bytes FROM usage WHERE bytes").fetchall():
            quota.add(owner, size)
        if (free := shutil.disk_usage(self._folder).free - BYTES_LEFT_FREE) < quota.limit:
            query = "SELECT freelist_count * page_size FROM pragma_freelist_count, pragma_page_size"
            quota.limit = min(quota.limit, quota.total + free + self._run(query).fetchone()[0])
        return quota

    def _next_to_evict(self, owner: str, quota: Quota) -> str | None:
        """Of the key that holds the most, and never of one that holds less than this one would."""
        query = (
            f"SELECT id FROM records WHERE owner = ? AND front IS NULL AND {_HAS_A_USE} "
            "AND evictable_at <= ? ORDER BY used_at LIMIT 1"
        )
        for holder, held in quota.held.most_common():
            is_fair = holder == owner or held > quota.held[owner]
            if is_fair and (found := self._run(query, [holder, time.time()]).fetchone()):
                return str(found[0])
        return None

    def _row(self, where: str, values: list[Any], parts: list[Part]) -> Row | None:
        if (found := self._run(f"{_ROW} WHERE {where}", values).fetchone()) is None:
            return None
        record, owner, about, is_running, resumes, retry_key = found
        query = f"SELECT name, data FROM parts WHERE record = ? AND name IN ({_marks(parts)})"
        rows = self._run(query, [record, *parts]).fetchall() if parts else []
        about = msgspec.msgpack.decode(about, type=About)
        named = {Part(name): data for name, data in rows}
        return Row(record, owner, about, bool(is_running), resumes, retry_key, named)

    def _put(self, record: str, parts: dict[Part, bytes]) -> None:
        if parts:
            values = [value for name, data in parts.items() for value in (record, name, data)]
            self._run(f"REPLACE INTO parts VALUES {', '.join(['(?, ?, ?)'] * len(parts))}", values)

    def _remove(self, record: str, parts: list[Part], with_entries: bool) -> None:
        query = f"DELETE FROM parts WHERE record = ? AND name IN ({_marks(parts)})"
        self._run(query, [record, *parts])
        if with_entries:
            self._run("DELETE FROM entries WHERE record = ?", [record])


def _marks(values: Collection[object]) -> str:
    return ", ".join("?" * len(values))
