"""What an operator may ask of keys, read from a request's fields or a command's flags."""

import re
import time
import unicodedata
from collections.abc import Collection
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from gateway.config.schema import KeySettings
from gateway.config.values import LAST_TIME
from gateway.keys.schema import SECRET, StoredKey
from shared.errors import invalid

MAX_NAME_LENGTH = 128
MAX_GRACE_DAYS = 365

# The names of keys that the config leaves unnamed, of a report's total, and of no URL's path.
_RESERVED = re.compile(r"anonymous|(key|admin)-\d+|\(all\)|\.\.?")

S = TypeVar("S", bound=Struct)


class KeyChange(KeySettings, frozen=True, kw_only=True):
    """A field that is left out stays as it is, and null gives it its default."""

    expires_at: Annotated[int, Meta(ge=0, le=LAST_TIME)] | None = None


class NewKey(KeyChange, frozen=True, kw_only=True):
    name: str


class Rotation(Struct):
    grace_seconds: float = 0

    def __post_init__(self) -> None:
        if not 0 <= self.grace_seconds <= MAX_GRACE_DAYS * 86_400:
            raise ValueError(f"The field `grace_seconds` must be from 0 to {MAX_GRACE_DAYS} days.")


def read_name(text: str) -> str:
    if SECRET.search(text):
        raise invalid("name", "That is a key's secret. Give the key's name instead.")
    return composed(text.strip())


def composed(name: str) -> str:
    """Names that look the same are the same, however their accents were typed."""
    return unicodedata.normalize("NFC", name)


def read_new(fields: dict[str, Any], served: Collection[str] | None) -> NewKey:
    """`served` are the names of the models, if they are known."""
    new = read_exactly(fields, NewKey)
    name = read_name(new.name)
    if not 0 < len(name) <= MAX_NAME_LENGTH or not name.isprintable() or "/" in name:
        message = f"`name` must have 1 to {MAX_NAME_LENGTH} printable characters, and no slash."
        raise invalid("name", message)
    if _RESERVED.fullmatch(name):
        raise invalid("name", f"The `name` {name!r} is reserved. Choose another.")
    _check(new, fields, served)
    return msgspec.structs.replace(new, name=name)


def changed(key: StoredKey, fields: dict[str, Any], served: Collection[str] | None) -> StoredKey:
    if fields.get("name", key.name) != key.name:
        raise invalid("name", "A key's `name` cannot be changed. Add a new key.")
    fields = {name: value for name, value in fields.items() if name != "name"}
    current = msgspec.to_builtins(key.settings) | {"expires_at": key.expires_at}
    change = read_exactly(current | fields, KeyChange)
    _check(change, fields, served)
    return msgspec.structs.replace(key, settings=settings_of(change), expires_at=change.expires_at)


def settings_of(key: KeySettings) -> KeySettings:
    """Without the fields that a subclass adds."""
    return KeySettings(**{name: getattr(key, name) for name in KeySettings.__struct_fields__})


def read_exactly(fields: dict[str, Any], kind: type[S]) -> S:
    """A mistyped limit must not leave a key without one."""
    known = kind.__struct_encode_fields__
    for name in fields:
        if name in ("key", "key_env"):
            raise invalid(name, f"The server makes each secret, so `{name}` cannot be given.")
        if name not in known:
            message = f"There is no field `{name[:80]}`. The fields are {', '.join(known)}."
            raise invalid(name[:80], message)
    given = {name: value for name, value in fields.items() if value is not None}
    try:
        return msgspec.convert(given, kind, strict=False)
    except msgspec.ValidationError as error:
        field = re.search(r"`\$\.(\w+)|field `(\w+)", str(error))
        raise invalid(field and (field[1] or field[2]), str(error).replace("`$.", "`")) from None


def _check(key: KeyChange, fields: dict[str, Any], served: Collection[str] | None) -> None:
    """Only what is being set, so that a key that has expired or lost a model can be changed."""
    if "expires_at" in fields and key.expires_at is not None and key.expires_at <= time.time():
        raise invalid("expires_at", "`expires_at` is in the past. To end a key now, revoke it.")
    listed = set(key.models or ()) if "models" in fields else set()
    if served is not None and (unknown := listed.difference(served)):
        message = f"`models` lists {min(unknown)[:200]!r}, which is not served."
        raise invalid("models", f"{message} The models are {', '.join(sorted(served))}.")
