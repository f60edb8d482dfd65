"""Gives a new front the models that were added at run time, and stores a change to them."""

import contextlib
import os
from pathlib import Path

import msgspec

from gateway.config.added import FILE, AddedModelError, Entry, ModelEdit, edited, read_entries
from gateway.config.load import load_config
from gateway.config.schema import ServerConfig
from shared.disk import sync_to_disk
from shared.errors import StartError


class AddedModels:
    """A change is stored only when its front takes over, so one that fails leaves no trace."""

    def __init__(self, folder: str | None, texts: dict[str, str], edit: bytes = b"") -> None:
        """`texts` are those that the config comes from. Raises `StartError`."""
        self.entries: list[Entry] = []
        self.edit = msgspec.json.decode(edit, type=ModelEdit) if edit else None
        self.path = path = Path(folder or "", FILE)
        self._staged: Path | None = None
        if not folder:
            return
        try:
            on_disk = path.read_text("utf-8-sig") if path.exists() else ""
            text = texts.setdefault(str(path), on_disk)
            if self.edit:
                text = texts[str(path)] = edited(read_entries(text, path), self.edit)
            self.entries = read_entries(text, path)
            if text != on_disk:  # also for a front that undoes a change
                path.parent.mkdir(0o700, parents=True, exist_ok=True)
                self._staged = path.with_name(f"{FILE}.{os.getpid()}")
                self._staged.write_text(text, "utf-8")
                sync_to_disk(self._staged)
        except (OSError, UnicodeDecodeError) as error:
            raise StartError(f"cannot use {path}: {error}") from None

    def load_config(self, arguments: list[str]) -> ServerConfig:
        try:
            return load_config(arguments, added=self.entries)
        except AddedModelError as error:
            if self.edit:
                raise
            raise StartError(
                f"{error}. It is listed in {self.path}, where you can remove it"
            ) from None

    def store(self) -> None:
        if self._staged:
            self._staged.replace(self.path)
            sync_to_disk(self.path.parent)
            for left in self.path.parent.glob(f"{FILE}.*"):  # by fronts that did not take over
                with contextlib.suppress(OSError):
                    left.unlink()
