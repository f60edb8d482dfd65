"""Every change to what is stored. Each is one transaction, made after its bytes are on disk."""

import contextlib
import functools
import sqlite3
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any, BinaryIO, Concatenate, NamedTuple, ParamSpec, TypeVar

import msgspec
from filelock import FileLock, Timeout
from msgspec.structs import astuple, replace

from gateway.quota import KeyCount
from gateway.storage.database import DatabaseThread, open_database
from gateway.storage.files import FileStore
from gateway.storage.schema import (
    KEPT_SECONDS,
    MIGRATIONS,
    NEXT,
    Batch,
    File,
    ResultCommit,
    Status,
    now,
)
from shared.errors import ErrorCode, RequestError, invalid

P = ParamSpec("P")
T = TypeVar("T")

# A server that starts holds the lock for a moment, to see whether there is work for it.
LOCK_WAIT_SECONDS = 2
DATABASE = "store.sqlite"
COPY_BYTES = 2**20
# These are for each key.
MAX_FILES = 100_000
MAX_BATCHES = 100_000
MAX_UNFINISHED_BATCHES = 1000

_IS_READ = "EXISTS (SELECT 1 FROM batches WHERE kept_until IS NULL AND input_file_id = files.id)"


class Page(NamedTuple):
    after: str | None
    limit: int
    is_ascending: bool = False


def _on_thread(
    method: Callable[Concatenate["Store", P], T],
) -> Callable[Concatenate["Store", P], Coroutine[None, None, T]]:
    @functools.wraps(method)
    async def call(store: "Store", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await store.thread.run(method, store, *args, **kwargs)

    return call


class Store:
    """An `owner` of None is an admin, who acts on every key's files and batches."""

    def __init__(self, folder: Path, max_bytes: int, tenants: KeyCount) -> None:
        self.folder = folder
        self.thread = DatabaseThread("store")
        self._limits = max_bytes, tenants
        self._held = contextlib.ExitStack()

    @_on_thread
    def exists(self) -> bool:
        return (self.folder / DATABASE).exists()

    @_on_thread
    def open(self) -> None:
        """Until `close`, no other server can."""
        self._held.close()
        with contextlib.ExitStack() as stack:
            try:
                self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                stack.enter_context(FileLock(self.folder / "lock", LOCK_WAIT_SECONDS))
            except Timeout:
                message = "Another server holds the stored batches. Use another --state-dir."
                raise RequestError(ErrorCode.STORAGE_UNAVAILABLE, message) from None
            self._db = open_database(self.folder / DATABASE, MIGRATIONS, "stored batches")
            stack.callback(self._db.close)
            self.contents = FileStore(self.folder / "files", *self._limits)
            files = self._db.execute("SELECT id, owner, bytes FROM files").fetchall()
            ordered = filter(lambda batch: batch.order_bytes, self._unfinished_batches())
            self.contents.tidy(files + [(b.order_file_id, b.owner, b.order_bytes) for b in ordered])
            self._held = stack.pop_all()

    @_on_thread
    def close(self) -> None:
        self._held.close()

    @_on_thread
    def sweep(self) -> None:
        """Remove what has expired."""
        query = f"SELECT id FROM files WHERE expires_at <= ? AND NOT {_IS_READ}"
        for (file_id,) in self._db.execute(query, [now()]).fetchall():
            self._remove_file(file_id)
        with self._db:
            self._db.execute("DELETE FROM batches WHERE kept_until <= ?", [now()])

    # Files.

    @_on_thread
    def add_file(self, file: File) -> None:
        self._require_fewer(MAX_FILES, "files", "files", file.owner)
        with self._db:
            self._put_file(file)

    @_on_thread
    def file(self, owner: str, file_id: str) -> File:
        return File(*self._find("file", "SELECT * FROM files", owner, file_id))

    @_on_thread
    def files(self, owner: str | None, page: Page, purpose: str | None) -> list[File]:
        query, values = "SELECT * FROM files WHERE purpose = coalesce(?, purpose)", [purpose]
        if owner is not None:
            query, values = f"{query} AND owner = ?", [purpose, owner]
        return [File(*row) for row in self._page(query, values, page)]

    @_on_thread
    def delete_file(self, owner: str | None, file_id: str) -> None:
        query = f"SELECT expires_at IS NULL OR {_IS_READ} FROM files"
        if self._find("file", query, owner, file_id)[0]:
            query = "SELECT id FROM batches WHERE kept_until IS NULL AND instr(record, ?) LIMIT 10"
            users = ", ".join(row[0] for row in self._db.execute(query, [file_id]))
            message = f"A batch is using this file: {users}. Cancel it, or wait for its end."
            raise RequestError(ErrorCode.CONFLICT, message)
        self._remove_file(file_id)

    # Batches.

    @_on_thread
    def add_batch(self, batch: Batch) -> Batch:
        file = File(*self._find("file", "SELECT * FROM files", batch.owner, batch.input_file_id))
        if file.purpose != "batch":
            raise invalid("input_file_id", "That file holds a batch's results, not requests.")
        self._require_fewer(MAX_BATCHES, "batches", "batches", batch.owner)
        unfinished = "(SELECT owner FROM batches WHERE kept_until IS NULL)"
        self._require_fewer(MAX_UNFINISHED_BATCHES, "unfinished batches", unfinished, batch.owner)
        with self._db:
            return self._put_batch(replace(batch, total=file.rows))

    @_on_thread
    def batch(self, owner: str | None, batch_id: str) -> Batch:
        return self._get_batch(owner, batch_id)

    @_on_thread
    def batches(self, owner: str, page: Page) -> list[Batch]:
        rows = self._page("SELECT record FROM batches WHERE owner = ?", [owner], page)
        return list(map(_batch, rows))

    @_on_thread
    def unfinished_batches(self) -> list[Batch]:
        return self._unfinished_batches()

    @_on_thread
    def put_order(self, batch: Batch, order: BinaryIO) -> int:
        """Gives its size. It counts once the batch has that as its `order_bytes`."""
        size = order.seek(0)
        while piece := order.read(COPY_BYTES):
            self.contents.write(batch.order_file_id, size, piece, owner=batch.owner)
            size += len(piece)
        if size:
            self.contents.sync(batch.order_file_id, is_new=True)
        return size

    @_on_thread
    def advance(self, owner: str | None, batch_id: str, status: Status, /, **changes: Any) -> Batch:
        """The batch as it then stands, which is unchanged if it cannot go to that status."""
        batch = self._get_batch(owner, batch_id)
        if status not in NEXT.get(batch.status, ()):
            return batch
        batch = replace(batch, status=status, times=batch.times | {status: now()}, **changes)
        if batch.has_ended:
            for written in (batch.progress.output, batch.progress.errors):
                self.contents.cut(written.file_id, written.bytes or None)
        with self._db:
            self._put_result_files(batch)
            self._put_batch(batch)
        if batch.has_ended:
            self.contents.remove(batch.order_file_id)
        return batch

    @_on_thread
    def add_results(self, owner: str, batch_id: str, commit: ResultCommit) -> Batch:
        batch, progress = self._get_batch(owner, batch_id), commit.progress
        for written, lines in ((progress.output, commit.output), (progress.errors, commit.errors)):
            if lines:
                offset = written.bytes - len(lines)
                self.contents.write(written.file_id, offset, lines, owner=owner)
                self.contents.sync(written.file_id, is_new=not offset)
        batch = replace(batch, progress=progress)
        with self._db:
            self._put_result_files(batch)
            return self._put_batch(batch)

    def _unfinished_batches(self) -> list[Batch]:
        query = "SELECT record FROM batches WHERE kept_until IS NULL ORDER BY id"
        return list(map(_batch, self._db.execute(query)))

    def _get_batch(self, owner: str | None, batch_id: str) -> Batch:
        return _batch(self._find("batch", "SELECT record FROM batches", owner, batch_id))

    def _put_batch(self, batch: Batch) -> Batch:
        kept = max(KEPT_SECONDS, batch.results_kept_seconds)
        kept_until = now() + kept if batch.has_ended else None
        record = msgspec.json.encode(batch).decode()
        self._db.execute(
            "INSERT INTO batches VALUES (?, ?, ?, ?, ?) ON CONFLICT (id) "
            "DO UPDATE SET kept_until = excluded.kept_until, record = excluded.record",
            [batch.id, batch.owner, batch.input_file_id, kept_until, record],
        )
        return batch

    def _put_result_files(self, batch: Batch) -> None:
        expires_at = now() + batch.results_kept_seconds if batch.has_ended else None
        for kind, written in (("output", batch.progress.output), ("error", batch.progress.errors)):
            if written.rows:
                file = File(
                    written.file_id,
                    batch.owner,
                    f"{batch.id}_{kind}.jsonl",
                    "batch_output",
                    batch.created_at,
                    expires_at,
                    written.bytes,
                    written.rows,
                )
                self._put_file(file)

    def _put_file(self, file: File) -> None:
        self._db.execute("REPLACE INTO files VALUES (?, ?, ?, ?, ?, ?, ?, ?)", astuple(file))

    def _remove_file(self, file_id: str) -> None:
        def forget() -> None:
            with self._db:
                self._db.execute("DELETE FROM files WHERE id = ?", [file_id])

        try:
            forget()
        except sqlite3.OperationalError:  # on a full disk, it needs the file's room first
            self.contents.remove(file_id)
            forget()
        self.contents.remove(file_id)

    def _find(self, kind: str, select: str, owner: str | None, object_id: str) -> Any:
        query = f"{select} WHERE owner = coalesce(?, owner) AND id = ?"
        if row := self._db.execute(query, [owner, object_id]).fetchone():
            return row
        raise RequestError(ErrorCode.NOT_FOUND, f"There is no {kind} {object_id[:100]!r}.")

    def _page(self, query: str, values: list[Any], page: Page) -> list[Any]:
        """One more than the page holds, if there is one."""
        if page.after:
            query += " AND id > ?" if page.is_ascending else " AND id < ?"
            values = [*values, page.after]
        query += f" ORDER BY id {'ASC' if page.is_ascending else 'DESC'} LIMIT ?"
        return self._db.execute(query, [*values, page.limit + 1]).fetchall()

    def _require_fewer(self, limit: int, kind: str, table: str, owner: str) -> None:
        query = f"SELECT count(*) FROM {table} WHERE owner = ?"
        if self._db.execute(query, [owner]).fetchone()[0] >= limit:
            message = f"This API key has reached its limit of {limit} {kind}."
            raise RequestError(ErrorCode.RATE_LIMIT_EXCEEDED, message)


def _batch(row: tuple[str]) -> Batch:
    return msgspec.json.decode(row[0], type=Batch)
