"""The keys that this front accepts, and what each may do. It does no I/O."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from gateway.config.keys import ANONYMOUS
from gateway.config.schema import KeyConfig, KeySettings, NumberedKey
from gateway.keys.schema import STORED_OWNER, StoredKey, hash_of
from gateway.scheduler.budgets import Budgets
from gateway.scheduler.tenant import Tenant
from gateway.telemetry.usage import UsageCounter
from shared.errors import ErrorCode, Failure

_UNKNOWN = Failure(ErrorCode.INVALID_API_KEY, "This server does not know that API key.")
_GONE = Failure(ErrorCode.INVALID_API_KEY, f"{_UNKNOWN.message} It may have been revoked.")
_ROTATED = Failure(ErrorCode.INVALID_API_KEY, "This API key has been rotated. Use the new one.")


@dataclass(slots=True, eq=False)
class Key:
    """A change of its settings holds for whatever already has it."""

    tenant: Tenant
    settings: KeySettings
    stored: StoredKey | None = None  # none for a key of the config

    @property
    def name(self) -> str:
        return self.tenant.name

    @property
    def owner(self) -> str:
        """Of its files, batches, stored responses and usage."""
        return self.tenant.owner

    @property
    def is_admin(self) -> bool:
        return self.settings.admin

    @property
    def may_remove_from(self) -> str | None:
        """The owner whose files it may delete and whose batches it may cancel. None is any."""
        return None if self.is_admin else self.owner


class Keyring:
    def __init__(self, configured: list[KeyConfig], usage: UsageCounter) -> None:
        # Every client of a server without keys, and otherwise one in --admin-networks.
        self.anonymous = Key(Tenant(ANONYMOUS), KeySettings())
        self.is_open = not configured  # it never opens again
        self.knows_stored_keys = False  # so an owner that is missing among them has been revoked
        self.by_name: dict[str, Key] = {}
        self.on_revoked: list[Callable[[Tenant], None]] = []
        self._usage = usage
        self._by_owner: dict[str, Key] = {}
        # Only hashes are compared, so timing tells nothing of how near a guess was.
        self._by_hash: dict[str, Key] = {}
        for entry in configured:
            secret_hash = hash_of(entry.key.encode())
            # In another order, a numbered key's name would be another key's.
            owner = f"sha256:{secret_hash}" if isinstance(entry, NumberedKey) else None
            key = self._by_hash[secret_hash] = self._add(entry.name, owner or f"name:{entry.name}")
            self._configure(key, entry)

    @property
    def keys(self) -> list[Key]:
        return [self.anonymous] if self.is_open else list(self.by_name.values())

    def count(self) -> int:
        """Of those that share the server's limits."""
        return len(self.by_name) or 1

    def find(self, secret: bytes) -> Key | Failure:
        if (key := self._by_hash.get(secret_hash := hash_of(secret))) is None:
            return _GONE if self.knows_stored_keys else _UNKNOWN
        stored = key.stored
        if stored and secret_hash == stored.old_hash and time.time() >= stored.old_until:
            return _ROTATED
        return key.tenant.expiry() or key

    def of_owner(self, owner: str) -> Key | None:
        if owner == ANONYMOUS and self.is_open:
            return self.anonymous
        return self._by_owner.get(owner)

    def was_revoked(self, owner: str) -> bool:
        is_stored = self.knows_stored_keys and owner.startswith(STORED_OWNER)
        return is_stored and owner not in self._by_owner

    def clash_with(self, stored: StoredKey) -> Key | None:
        """The key of the config that has its name or its secret."""
        others = self.by_name.get(stored.name), *map(self._by_hash.get, stored.hashes)
        return next((key for key in others if key and not key.stored), None)

    def put(self, stored: StoredKey) -> None:
        """Add it, or change the one that has its id."""
        key = self._by_owner.get(stored.owner) or self._add(stored.name, stored.owner)
        self._forget_hashes(key)
        self._by_hash |= dict.fromkeys(stored.hashes, key)
        key.stored, key.tenant.expires_at = stored, stored.expires_at
        self._configure(key, stored.settings)

    def revoke(self, owner: str) -> None:
        if key := self._by_owner.pop(owner, None):  # one that clashed was never in use
            del self.by_name[key.name]
            self._forget_hashes(key)
            key.tenant.revoke()
            for react in self.on_revoked:
                react(key.tenant)

    def _add(self, name: str, owner: str) -> Key:
        key = self.by_name[name] = self._by_owner[owner] = Key(
            Tenant(name, owner=owner), KeySettings()
        )
        return key

    def _configure(self, key: Key, settings: KeySettings) -> None:
        key.settings, tenant = settings, key.tenant
        tenant.set_limits(
            settings.weight,
            settings.max_concurrent_requests,
            settings.requests_per_minute,
            settings.tokens_per_minute,
        )
        budgets = settings.tokens_per_day, settings.tokens_per_month
        spent = partial(self._usage.spent, key.owner)
        tenant.budgets = Budgets(*budgets, spent) if any(budgets) else None

    def _forget_hashes(self, key: Key) -> None:
        for secret_hash in key.stored.hashes if key.stored else ():
            del self._by_hash[secret_hash]
