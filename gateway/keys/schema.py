"""What is stored about a key. A change here, or to `KeySettings`, changes the stored format."""

import hashlib
import re
import secrets

from msgspec import Struct

from gateway.config.schema import KeySettings

STORED_OWNER = "id:"
SECRET = re.compile(r"hr-(?P<tag>[0-9a-f]{8})[0-9a-f]{48}")


class StoredKey(Struct, frozen=True, kw_only=True):
    id: str  # a later key with the same name has another
    name: str
    hash: str
    created_at: int
    settings: KeySettings
    expires_at: int | None = None
    old_hash: str | None = None  # of the secret from before the last rotation
    old_until: float = 0

    @property
    def owner(self) -> str:
        return STORED_OWNER + self.id

    @property
    def hashes(self) -> list[str]:
        return [self.hash, self.old_hash] if self.old_hash else [self.hash]


def new_secret(tag: str) -> str:
    """With 192 random bits, a quick hash is as safe as a slow one."""
    return f"hr-{tag}{secrets.token_hex(24)}"


def hash_of(secret: bytes) -> str:
    return hashlib.sha256(secret).hexdigest()


# One that has been released is never edited. Fronts share this database while one of them drains,
# so a later entry may only add to it.
KEY_MIGRATIONS = [
    """
    CREATE TABLE keys (
        revision INTEGER PRIMARY KEY AUTOINCREMENT,  -- each change of a key takes the next
        id TEXT NOT NULL UNIQUE,
        name TEXT NOT NULL UNIQUE,
        record TEXT NOT NULL
    );
    -- Each secret starts with it, so one from this store is known even after it was revoked.
    CREATE TABLE store AS SELECT lower(hex(randomblob(4))) AS tag
    """,
]
