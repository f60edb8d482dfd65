"""A key as an operator sees it, through the API or in a folder."""

import math
import time
from collections.abc import Callable
from typing import Any

import msgspec

from gateway.config.schema import KeySettings
from gateway.keys.changes import settings_of
from gateway.keys.schema import StoredKey
from gateway.telemetry.usage import periods_at

# Gives an owner's tokens in a period.
Spent = Callable[[str, str], int]


def describe(
    name: str, owner: str, settings: KeySettings, stored: StoredKey | None, spent: Spent
) -> dict[str, Any]:
    """It has neither the secret nor its hash."""
    day, month = periods_at(now := time.time())
    is_in_grace = stored and stored.old_until > now
    return {
        "object": "key",
        "name": name,
        "source": "stored" if stored else "config",
        **msgspec.to_builtins(settings_of(settings)),
        "created_at": stored.created_at if stored else None,
        "expires_at": stored.expires_at if stored else None,
        "old_key_expires_at": math.ceil(stored.old_until) if stored and is_in_grace else None,
        "tokens_today": spent(owner, day),
        "tokens_this_month": spent(owner, month),
    }


def describe_stored(key: StoredKey, spent: Spent) -> dict[str, Any]:
    return describe(key.name, key.owner, key.settings, key, spent)
