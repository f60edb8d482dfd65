"""Keeps a front's keyring equal to the stored keys, whichever process changes them."""

import asyncio
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from gateway import log
from gateway.config.schema import ServerConfig
from gateway.keys.keyring import Keyring
from gateway.keys.store import KeyStore, KeyUpdates, ServerFacts
from gateway.storage.database import DatabaseThread
from shared.errors import ErrorCode, RequestError, StartError

T = TypeVar("T")

POLL_SECONDS = 0.1


class KeyManager:
    def __init__(
        self,
        keyring: Keyring,
        config: ServerConfig,
        state_folder: str | None,
        adapters: Callable[[], list[str]] = list,
    ) -> None:
        """Without a `state_folder`, the server has only the keys of its config."""
        names = [name for model in config.models for name in model.names]
        facts = ServerFacts(config.keys, lambda: [*names, *adapters()])
        self._keyring = keyring
        self._config_file = config.general.config
        self._is_folder_named = bool(config.general.state_dir)
        self._store = KeyStore(Path(state_folder), facts) if state_folder else None
        # They advance only as updates are applied, so a task that is cancelled loses none.
        self._revision = 0
        self._owners: set[str] = set()
        self._thread = DatabaseThread("keys")
        self._one_at_a_time = asyncio.Lock()  # updates must be applied in their order

    async def open(self, refuses_clashes: bool) -> None:
        """Raises `StartError`, as a server that cannot read its keys must not run without them."""
        if not (store := self._store):
            return
        try:
            clashes = self._apply(await self._read(store))
        except RequestError as error:
            raise unreadable(store, error) from None
        for clash in clashes:
            if refuses_clashes:
                raise StartError(clash)
            log.error("A stored key is not in use: %s", clash)

    async def close(self) -> None:
        if self._store:
            await self._thread.run(self._store.close)

    async def change(self, edit: Callable[[KeyStore], T]) -> T:
        """When it returns, the change is on disk and holds in this front."""
        # Every server of this user shares the default folder, and its first key would close them.
        if not (store := self._store) or not (
            self._is_folder_named or self._keyring.knows_stored_keys
        ):
            raise RequestError(
                ErrorCode.CONFLICT,
                "Keys are stored only in a folder that was named, so start the server with "
                "--state-dir. A key from the config can be changed only there.",
            )
        async with self._one_at_a_time:
            await self._take_outside_changes(store)
            result = await self._thread.run(edit, store)
            self._apply(await self._read(store))
        return result

    async def catch_up(self, is_quiet: bool = False) -> None:
        if store := self._store:
            async with self._one_at_a_time:
                await self._take_outside_changes(store, is_quiet)

    async def follow(self, is_quiet: Callable[[], bool]) -> None:
        """Until cancelled. A newer front or `headrace keys` may change the folder."""
        trouble = ""
        while store := self._store:
            try:
                await self.catch_up(is_quiet())
                trouble = ""
            except RequestError as error:
                if trouble != (trouble := str(error)):
                    log.error("Changes to the keys in %s cannot be read. %s", store.folder, error)
            await asyncio.sleep(POLL_SECONDS)

    async def _take_outside_changes(self, store: KeyStore, is_quiet: bool = False) -> None:
        updates = await self._read(store)
        revoked = [key.name for key in map(self._keyring.of_owner, updates.revoked) if key]
        written = [key.name for key in updates.written]
        clashes = self._apply(updates)
        if is_quiet:
            return
        for clash in clashes:
            log.error("A stored key is not in use: %s", clash)
        for what, names in (("revoked", revoked), ("added or changed", written)):
            if names:
                log.info("Another process has %s keys in %s: %s", what, store.folder, names)

    async def _read(self, store: KeyStore) -> KeyUpdates:
        if not (self._keyring.knows_stored_keys or await self._thread.run(store.has_had_keys)):
            return KeyUpdates(0, [], set())
        self._keyring.is_open = False  # even if they cannot be read
        updates = await self._thread.run(store.updates, self._revision, self._owners)
        self._keyring.knows_stored_keys = True
        return updates

    def _apply(self, updates: KeyUpdates) -> list[str]:
        """Gives what is wrong with the keys that it left out."""
        assert self._store
        self._revision = updates.revision
        self._owners -= updates.revoked
        self._owners |= {stored.owner for stored in updates.written}
        for owner in updates.revoked:
            self._keyring.revoke(owner)
        clashes = []
        for stored in updates.written:
            if other := self._keyring.clash_with(stored):
                arguments = stored.name, "--state-dir", str(self._store.folder.parent)
                clashes.append(
                    f"the key {other.name!r} from {self._config_file or 'the flags or environment'}"
                    f" has the same {'name' if other.name == stored.name else 'secret'} as the key "
                    f"{stored.name!r} in {self._store.folder}; take the first out, or remove the "
                    f"second with `headrace keys revoke {shlex.join(arguments)}`"
                )
            else:
                self._keyring.put(stored)
        return clashes


def unreadable(store: KeyStore, error: RequestError) -> StartError:
    return StartError(f"the API keys in {store.folder} cannot be read. {error}")
