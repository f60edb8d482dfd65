"""The API keys, and what each may do."""

import hashlib
import secrets
from dataclasses import dataclass

from gateway.config.schema import KeyConfig, NumberedKey
from gateway.scheduler.tenant import Tenant


@dataclass(frozen=True)
class Key:
    tenant: Tenant
    owner: str  # of its stored files and batches
    is_admin: bool = False
    is_bulk: bool = False
    models: frozenset[str] | None = None

    @property
    def may_remove_from(self) -> str | None:
        """The owner whose files it may delete and whose batches it may cancel. None is any."""
        return None if self.is_admin else self.owner


class Keyring:
    def __init__(self, settings: list[KeyConfig]) -> None:
        self._pepper = secrets.token_bytes(32)
        self._keys = {self._digest(entry.key.encode()): _key(entry) for entry in settings}
        # Every client of a server without keys, and otherwise one in --admin-networks.
        self.anonymous = Key(Tenant("anonymous"), "anonymous")
        self.is_empty = not settings
        self.keys = list(self._keys.values()) or [self.anonymous]

    def find(self, secret: bytes) -> Key | None:
        return self._keys.get(self._digest(secret))

    def _digest(self, secret: bytes) -> bytes:
        """Only keyed hashes are compared, so timing tells nothing of how near a guess was."""
        return hashlib.blake2b(secret, key=self._pepper).digest()


def _key(entry: KeyConfig) -> Key:
    tenant = Tenant(
        entry.name,
        entry.weight,
        entry.max_concurrent_requests,
        entry.requests_per_minute,
        entry.tokens_per_minute,
    )
    models = None if entry.models is None else frozenset(entry.models)
    owner = f"name:{entry.name}"
    if isinstance(entry, NumberedKey):  # in another order, its name would be another key's
        owner = f"sha256:{hashlib.sha256(entry.key.encode()).hexdigest()}"
    return Key(tenant, owner, entry.admin, entry.service_class == "bulk", models)
