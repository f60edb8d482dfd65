"""Sets a config's keys against the stored ones, before a server starts with both."""

import contextlib
from pathlib import Path

from msgspec.structs import replace

from gateway.config.keys import is_from_environment
from gateway.config.schema import KeyConfig, NumberedKey, ServerConfig
from gateway.keys.keyring import Keyring
from gateway.keys.manager import KeyManager, unreadable
from gateway.keys.store import KeyStore
from gateway.storage.files import disk_faults
from gateway.telemetry.usage import UsageCounter
from shared.errors import RequestError


def without_stored_secrets(config: ServerConfig, state_folder: str | None) -> ServerConfig:
    """The commands and the server read the same variables, and often in one shell.

    A stored key's secret there is for the commands. As a key of the config, it would outlast its
    own rotation or revocation.
    """
    if state_folder is None:
        return config

    def is_for_commands(key: KeyConfig) -> bool:
        is_variable = isinstance(key, NumberedKey) and is_from_environment(key, config.access)
        return is_variable and store.has_made(key.key)

    try:
        with disk_faults(), contextlib.closing(store := KeyStore(Path(state_folder))):
            return replace(config, keys=[key for key in config.keys if not is_for_commands(key)])
    except RequestError as error:
        raise unreadable(store, error) from None


async def check_stored_keys(config: ServerConfig, state_folder: str | None) -> None:
    """Raises the `StartError` that a start would."""
    manager = KeyManager(Keyring(config.keys, UsageCounter()), config, state_folder)
    try:
        await manager.open(refuses_clashes=True)
    finally:
        await manager.close()
