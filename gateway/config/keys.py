"""Gathers the API keys from flags, the environment and the config file. No message shows one."""

import os
import re

from msgspec.structs import replace

from gateway.config.schema import AccessConfig, KeyConfig, NumberedKey
from shared.errors import StartError

MAX_KEYS = 10_000
ANONYMOUS = "anonymous"  # the name of a client that needs no key
KEY_VARIABLES = frozenset({"HEADRACE_API_KEY", "VLLM_API_KEY", "HEADRACE_ADMIN_KEY"})
_SENDABLE = re.compile(r"[!-~]{1,1024}")


def gather_keys(access: AccessConfig, listed: list[KeyConfig], served: set[str]) -> list[KeyConfig]:
    secrets = access.api_key or _variable("HEADRACE_API_KEY") or _variable("VLLM_API_KEY")
    admin_secrets = access.admin_key or _variable("HEADRACE_ADMIN_KEY")
    sourced: list[tuple[str, KeyConfig]] = [
        *(("--api-key", NumberedKey(f"key-{n}", s)) for n, s in enumerate(secrets, 1)),
        *(
            ("--admin-key", NumberedKey(f"admin-{n}", s, admin=True))
            for n, s in enumerate(admin_secrets, 1)
        ),
        *((f"`keys[{place}]`", entry) for place, entry in enumerate(listed)),
    ]
    if len(sourced) > MAX_KEYS:
        raise StartError(f"there are more than {MAX_KEYS} keys")
    by_secret: dict[str, KeyConfig] = {}
    names = {ANONYMOUS}
    for source, entry in sourced:
        key = replace(entry, key=_secret(source, entry))
        if twin := by_secret.get(key.key):
            raise StartError(f"{source} has the same key as {twin.name!r}")
        if key.name in names:
            raise StartError(f"{source} has the name {key.name!r}, which is taken")
        if unknown := set(key.models or ()) - served:
            raise StartError(f"{source} lists {min(unknown)!r} in `models`, which is not served")
        by_secret[key.key] = key
        names.add(key.name)
    return list(by_secret.values())


def _variable(name: str) -> list[str]:
    if name in os.environ and not os.environ[name].strip():
        raise StartError(f"{name} is set, but empty: give it a key, or unset it")
    return [os.environ[name]] if name in os.environ else []


def _secret(source: str, entry: KeyConfig) -> str:
    if entry.key and entry.key_env:
        raise StartError(f"{source} has both `key` and `key-env`")
    if entry.key_env and not os.environ.get(entry.key_env):
        raise StartError(f"the variable that {source} names in `key-env` is not set, or is empty")
    secret = (os.environ[entry.key_env] if entry.key_env else entry.key).strip()
    if not _SENDABLE.fullmatch(secret):
        raise StartError(f"{source} needs a key of 1 to 1,024 ASCII characters, with no spaces")
    return secret


def is_from_environment(key: KeyConfig, access: AccessConfig) -> bool:
    if isinstance(key, NumberedKey):
        return not (access.admin_key if key.admin else access.api_key)
    return bool(key.key_env)
