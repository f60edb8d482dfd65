"""The adapters that were loaded at run time, with a copy of each, in a folder. Its calls block."""

import contextlib
import secrets
import shutil
from collections.abc import Collection
from pathlib import Path

import msgspec
from msgspec import Struct

from gateway.config.added import FORMAT, decode_stored
from shared.adapters import AdapterFiles, copy_adapter
from shared.disk import sync_to_disk


class StoredAdapter(Struct, frozen=True):
    name: str
    model: str  # its first name
    base: str  # what that model was loaded from
    source: str
    digest: str


class _Stored(Struct):
    format: int = FORMAT
    adapters: list[StoredAdapter] = []


class AdapterStore:
    def __init__(self, folder: Path) -> None:
        self.path = folder / "adapters.json"
        self._copies = folder / "adapters"

    def files_of(self, adapter: StoredAdapter) -> AdapterFiles:
        """A worker on another machine has no copy, and reads the source."""
        return AdapterFiles(adapter.digest, (str(self._copies / adapter.digest), adapter.source))

    def read(self) -> dict[str, StoredAdapter]:
        """Raises `StartError` or `OSError`."""
        text = self.path.read_text("utf-8", "replace") if self.path.exists() else "{}"
        return {
            adapter.name: adapter for adapter in decode_stored(text, _Stored, self.path).adapters
        }

    def write(self, adapters: Collection[StoredAdapter]) -> None:
        self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
        draft = self.path.with_suffix(".draft")
        draft.write_bytes(msgspec.json.format(msgspec.json.encode(_Stored(FORMAT, [*adapters]))))
        sync_to_disk(draft)
        draft.replace(self.path)
        sync_to_disk(self.path.parent)

    def keep_copy(self, folder: Path, digest: str) -> bool:
        """False if the files are no longer those. A folder that only workers have is not copied."""
        if (self._copies / digest).exists() or not folder.is_dir():
            return True
        draft = self._copies / f"draft-{secrets.token_hex(8)}"
        try:
            with contextlib.suppress(ValueError, FileNotFoundError):
                if copy_adapter(folder, draft) == digest:
                    for path in (*draft.iterdir(), draft):
                        sync_to_disk(path)
                    sync_to_disk(draft.rename(self._copies / digest).parent)
                    return True
            return False
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def remove_copies(self, but: Collection[str]) -> None:
        """Each is renamed first, so that no half of one keeps its name."""
        for path in self._copies.glob("*"):
            if path.name not in but:
                gone = path.rename(path.with_name(f"draft-{secrets.token_hex(8)}"))
                shutil.rmtree(gone, ignore_errors=True)
