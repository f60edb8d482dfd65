"""What is stored about a request. A change here is a change of the stored format."""

from enum import StrEnum, auto
from typing import NamedTuple

from msgspec import Struct

from shared.errors import Failure
from shared.outputs import Output


class About(Struct, frozen=True, kw_only=True):
    """What it takes to give the same answer again. It has none of the client's text."""

    path: str
    model: str  # the name that it is answered under
    settings_hash: str  # of that model's engine
    request_id: str
    created_at: int
    fingerprint: bytes = b""  # of a request with an `Idempotency-Key`
    is_background: bool = False  # it goes on with no client
    keeps_entries: bool = False  # for as long as it is stored


class Entry(Struct, array_like=True):
    """What one read of a generation gave. A record's entries are numbered from 0."""

    outputs: list[tuple[int, Output]] = []  # each with its choice
    epochs: dict[int, str] = {}  # the weights of each choice that is new here, or has new ones
    ended_at: int | None = None  # set in the last
    failure: Failure | None = None


class Part(StrEnum):
    REQUEST = auto()  # its body, while it may have to be resumed
    PREPARED = auto()  # its prompts, while it may be resumed or retried
    # A stored response has these. The last two stay for as long as a later response needs them.
    HEAD = auto()
    RESPONSE = auto()
    INPUT = auto()
    OUTPUT = auto()


class NewRecord(NamedTuple):
    id: str
    owner: str
    about: About
    parts: dict[Part, bytes]
    retry_key: str | None = None
    parent: str | None = None


class Row(NamedTuple):
    id: str
    owner: str
    about: About
    is_running: bool
    resumes: int
    retry_key: str | None
    parts: dict[Part, bytes]


# One that has been released is never edited. Fronts share this database while one of them drains,
# so a later entry may only add to it.
RECORD_MIGRATIONS = [
    """
    CREATE TABLE records (
        id TEXT PRIMARY KEY,
        owner TEXT NOT NULL,
        about BLOB NOT NULL,
        size INTEGER NOT NULL,
        front INTEGER,          -- that runs it, until it ends
        resumes INTEGER NOT NULL DEFAULT 0,
        retry_key TEXT,
        retry_until REAL,
        kept_until REAL,        -- while it is a stored response
        evictable_at REAL NOT NULL DEFAULT 0,
        used_at REAL NOT NULL,
        parent TEXT REFERENCES records
    );
    CREATE UNIQUE INDEX records_by_key ON records (owner, retry_key) WHERE retry_key NOT NULL;
    CREATE INDEX records_running ON records (front) WHERE front NOT NULL;
    CREATE INDEX records_by_retry ON records (retry_until) WHERE retry_until NOT NULL;
    CREATE INDEX records_by_expiry ON records (kept_until) WHERE kept_until NOT NULL;
    CREATE INDEX records_by_parent ON records (parent) WHERE parent NOT NULL;
    CREATE INDEX records_by_use ON records (owner, used_at)
        WHERE front IS NULL AND coalesce(retry_until, kept_until) NOT NULL;
    CREATE TABLE parts (
        record TEXT NOT NULL REFERENCES records ON DELETE CASCADE,
        name TEXT NOT NULL,
        data BLOB NOT NULL,
        PRIMARY KEY (record, name)
    );
    CREATE TABLE entries (
        record TEXT NOT NULL REFERENCES records ON DELETE CASCADE,
        number INTEGER NOT NULL,
        data BLOB NOT NULL,
        PRIMARY KEY (record, number)
    );
    CREATE TABLE usage (owner TEXT PRIMARY KEY, bytes INTEGER NOT NULL);
    CREATE TRIGGER count_in AFTER INSERT ON records BEGIN
        INSERT INTO usage VALUES (new.owner, new.size)
        ON CONFLICT (owner) DO UPDATE SET bytes = bytes + new.size;
    END;
    CREATE TRIGGER count_again AFTER UPDATE OF size ON records BEGIN
        UPDATE usage SET bytes = bytes + new.size - old.size WHERE owner = new.owner;
    END;
    CREATE TRIGGER count_out AFTER DELETE ON records BEGIN
        UPDATE usage SET bytes = bytes - old.size WHERE owner = old.owner;
    END
    """,
]
