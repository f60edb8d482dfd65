"""The two places where keys can be changed. Both give what the API would."""

import contextlib
import os
import sys
import time
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import quote

from gateway.cli.admin_client import AdminClient
from gateway.keys.listing import describe_stored
from gateway.keys.manager import POLL_SECONDS
from gateway.keys.schema import StoredKey
from gateway.keys.store import KeyStore, no_such_key
from gateway.storage.files import disk_faults
from gateway.supervisor.state_folder import USAGE
from gateway.telemetry.usage import Totals
from gateway.usage.table import open_usage, read_totals
from shared.errors import RequestError, StartError

Json = dict[str, Any]


class ServerKeys:
    def __init__(self, client: AdminClient) -> None:
        self._call = client.call

    def all(self) -> Json:
        return self._call("GET", "/admin/keys", "data")

    def add(self, fields: Json) -> Json:
        return self._call("POST", "/admin/keys", "key", json=fields)

    def change(self, name: str, fields: Json) -> Json:
        return self._call("PATCH", _path(name), "name", json=fields)

    def rotate(self, name: str, fields: Json) -> Json:
        return self._call("POST", f"{_path(name)}/rotate", "key", json=fields)

    def revoke(self, name: str) -> Json:
        return self._call("DELETE", _path(name), "deleted")


class FolderKeys:
    """It knows nothing of the keys and the models in a server's config."""

    def __init__(self, state_folder: Path) -> None:
        self._folder = state_folder

    def all(self) -> Json:
        with self._store() as store:
            return {"object": "list", "data": list(map(self._described, store.all()))}

    def add(self, fields: Json) -> Json:
        with self._changing(may_create=True) as store:
            is_first = not store.has_had_keys()
            key, secret = store.add(fields)
        if is_first:  # or else a mistyped folder would pass for the server's
            print(f"{self._folder} had no keys before this one.", file=sys.stderr)
        return self._described(key) | {"key": secret}

    def change(self, name: str, fields: Json) -> Json:
        with self._changing() as store:
            return self._described(store.change(name, fields))

    def rotate(self, name: str, fields: Json) -> Json:
        with self._changing() as store:
            key, secret = store.rotate(name, fields)
        return self._described(key) | {"key": secret}

    def revoke(self, name: str) -> Json:
        with self._changing() as store:
            return {"object": "key", "name": store.revoke(name).name, "deleted": True}

    @contextlib.contextmanager
    def _store(self, may_create: bool = False) -> Iterator[KeyStore]:
        with disk_faults(), contextlib.closing(KeyStore(self._folder)) as store:
            if not (may_create or self._folder.is_dir()):
                raise StartError(f"there is no folder {self._folder}")
            yield store

    @contextlib.contextmanager
    def _changing(self, may_create: bool = False) -> Iterator[KeyStore]:
        with self._store(may_create) as store:
            if os.geteuid() == 0 and self._folder.exists() and self._folder.stat().st_uid:
                raise StartError(
                    f"run this as the user who owns {self._folder}, as the server could not read "
                    "what root writes there"
                )
            yield store
        time.sleep(3 * POLL_SECONDS)  # so that it holds in a server that is running

    def _described(self, key: StoredKey) -> Json:
        return describe_stored(key, lambda owner, period: self._totals[period, owner])

    @cached_property
    def _totals(self) -> Totals:
        """A new secret must be shown even if the usage cannot be read."""
        with contextlib.suppress(RequestError), disk_faults():
            if (path := self._folder / USAGE).exists():
                with contextlib.closing(open_usage(path)) as database:
                    return read_totals(database, time.time())
        return Counter()


def _path(name: str) -> str:
    if "/" in name or name in ("", ".", "..") or not name.isprintable():  # it would be another path
        raise no_such_key(name)
    return f"/admin/keys/{quote(name)}"
