"""The keys in a state folder. Any number of processes may use it, and each change is atomic."""

import contextlib
import json
import secrets
import sqlite3
import tempfile
import time
from collections.abc import Callable, Collection, Iterator, Set
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from gateway.config.keys import MAX_KEYS
from gateway.config.schema import KeyConfig
from gateway.keys.changes import (
    Rotation,
    changed,
    composed,
    read_exactly,
    read_name,
    read_new,
    settings_of,
)
from gateway.keys.schema import KEY_MIGRATIONS, SECRET, STORED_OWNER, StoredKey, hash_of, new_secret
from gateway.storage.database import open_database
from shared.disk import sync_to_disk
from shared.errors import ErrorCode, RequestError

FOLDER, DATABASE = "api-keys", "keys.sqlite"

_LASTING_ADMIN = """
    SELECT 1 FROM keys
    WHERE json_extract(record, '$.settings.admin') AND json_extract(record, '$.expires_at') IS NULL
"""
_decode = msgspec.json.Decoder(StoredKey).decode


class ServerFacts(NamedTuple):
    """What a running server knows, and its folder does not."""

    configured: list[KeyConfig]
    served: Callable[[], Collection[str]]


class KeyUpdates(NamedTuple):
    revision: int
    written: list[StoredKey]
    revoked: set[str]  # their owners


class KeyStore:
    """Its folder is made with the first key. That it exists is what keeps a server closed."""

    def __init__(self, state_folder: Path, server: ServerFacts | None = None) -> None:
        self.folder = state_folder / FOLDER
        self._server = server
        self._configured = {composed(key.name): key for key in server.configured} if server else {}
        self._served = server.served if server else lambda: None
        self._has_configured_admin = any(key.admin for key in self._configured.values())
        self._connection: sqlite3.Connection | None = None

    def has_had_keys(self) -> bool:
        """Raises `OSError` if that cannot be told."""
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return bool(self._connection or self.folder.lstat())
        return False

    def close(self) -> None:
        if self._connection:
            self._connection.close()

    def all(self) -> list[StoredKey]:
        query = "SELECT record FROM keys ORDER BY name"
        return [_decode(row[0]) for row in self._db.execute(query)] if self.has_had_keys() else []

    def has_made(self, secret: str) -> bool:
        """Whether or not it still works."""
        found = SECRET.fullmatch(secret)
        return bool(found and self.has_had_keys() and found["tag"] == _tag(self._db))

    def updates(self, revision: int, known: Set[str]) -> KeyUpdates:
        """What any process has changed since a reader saw that revision, and those owners."""
        with self._transaction("BEGIN") as db:
            query = "SELECT revision, record FROM keys WHERE revision > ? ORDER BY revision"
            rows = db.execute(query, [revision]).fetchall()
            written, revoked = [_decode(record) for _, record in rows], set[str]()
            expected = len(known) + sum(key.owner not in known for key in written)
            if db.execute("SELECT count(*) FROM keys").fetchone()[0] < expected:
                [(ids,)] = db.execute("SELECT json_group_array(id) FROM keys")
                revoked = {*known} - {STORED_OWNER + key_id for key_id in json.loads(ids)}
        return KeyUpdates(rows[-1][0] if rows else revision, written, revoked)

    def add(self, fields: dict[str, Any]) -> tuple[StoredKey, str]:
        """The key, and its secret."""
        new = read_new(fields, self._served())
        self._require_not_configured(new.name)
        is_first = not self.has_had_keys()
        if is_first and not (self._configured or (new.admin and new.expires_at is None)):
            raise _conflict(
                "The first key must be an admin key that does not expire, since from then on "
                "only an admin key can manage keys."
            )
        with self._creating() if is_first else self._transaction() as db:
            if db.execute("SELECT 1 FROM keys WHERE name = ?", [new.name]).fetchone():
                raise _conflict(f"There is already a key named {new.name!r}.")
            count = db.execute("SELECT count(*) FROM keys").fetchone()[0]
            if count + len(self._configured) >= MAX_KEYS:
                raise _conflict(f"A server can have {MAX_KEYS:,} keys. Revoke one first.")
            secret = new_secret(_tag(db))
            key = StoredKey(
                id=secrets.token_hex(16),
                name=new.name,
                hash=hash_of(secret.encode()),
                created_at=int(time.time()),
                settings=settings_of(new),
                expires_at=new.expires_at,
            )
            return _put(db, key), secret

    def change(self, name: str, fields: dict[str, Any]) -> StoredKey:
        with self._changing(name) as key:
            return _put(self._db, changed(key, fields, self._served()))

    def rotate(self, name: str, fields: dict[str, Any]) -> tuple[StoredKey, str]:
        until = time.time() + read_exactly(fields, Rotation).grace_seconds
        with self._changing(name) as key:
            secret = new_secret(_tag(self._db))
            key = replace(key, hash=hash_of(secret.encode()), old_hash=key.hash, old_until=until)
            return _put(self._db, key), secret

    def revoke(self, name: str) -> StoredKey:
        with self._changing(name) as key:
            self._db.execute("DELETE FROM keys WHERE id = ?", [key.id])
            return key

    @property
    def _db(self) -> sqlite3.Connection:
        if self._connection is None:
            self._connection = _open(self.folder)
        return self._connection

    @contextlib.contextmanager
    def _transaction(self, begin: str = "BEGIN IMMEDIATE") -> Iterator[sqlite3.Connection]:
        with self._db as db:
            db.execute(begin)
            yield db

    @contextlib.contextmanager
    def _creating(self) -> Iterator[sqlite3.Connection]:
        """The folder appears with its first key in it, so a failure locks nobody out."""
        (parent := self.folder.parent).mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{FOLDER}-", dir=parent) as name:
            (staged := Path(name, FOLDER)).mkdir(0o700)
            with contextlib.closing(_open(staged)) as db, db:
                yield db
            staged.rename(self.folder)
        sync_to_disk(parent)

    @contextlib.contextmanager
    def _changing(self, name: str) -> Iterator[StoredKey]:
        self._require_not_configured(name := read_name(name))
        if not self.has_had_keys():
            raise no_such_key(name)
        with self._transaction() as db:
            row = db.execute("SELECT record FROM keys WHERE name = ?", [name]).fetchone()
            if row is None:
                raise no_such_key(name)
            yield (key := _decode(row[0]))
            # Whoever can write to the folder can always add another.
            is_needed = self._server and not self._has_configured_admin
            was_one = key.settings.admin and key.expires_at is None
            if is_needed and was_one and not db.execute(_LASTING_ADMIN).fetchone():
                raise _conflict(
                    f"{name!r} is the only admin key that does not expire, and without one nobody "
                    "could manage keys. Add another first, or rotate this one."
                )

    def _require_not_configured(self, name: str) -> None:
        if name in self._configured:
            raise _conflict(
                f"The key {name!r} comes from the server's config file, flags or environment, "
                "and can be changed only there."
            )


def _open(folder: Path) -> sqlite3.Connection:
    return open_database(folder / DATABASE, KEY_MIGRATIONS, "stored keys")


def _tag(database: sqlite3.Connection) -> str:
    return str(database.execute("SELECT tag FROM store").fetchone()[0])


def _put(database: sqlite3.Connection, key: StoredKey) -> StoredKey:
    row = key.id, key.name, msgspec.json.encode(key).decode()
    database.execute("REPLACE INTO keys (id, name, record) VALUES (?, ?, ?)", row)
    return key


def no_such_key(name: str) -> RequestError:
    return RequestError(ErrorCode.NOT_FOUND, f"There is no key named {name[:200]!r}.")


def _conflict(message: str) -> RequestError:
    return RequestError(ErrorCode.CONFLICT, message)
