"""The folder beside the output that lets the same command carry on."""

import contextlib
import hashlib
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import msgspec
from filelock import FileLock, Timeout

from gateway.cli.batch.options import Options
from shared.disk import sync_to_disk
from shared.errors import StartError

FORMAT = 1

T = TypeVar("T")


class SavedState(msgspec.Struct):
    format: int
    input_sha256: str  # of the file, followed by any settings
    target: str  # the server's URL, or the models of the command's own
    file_id: str | None = None
    output_sha256: str | None = None  # so that a crash at the very end leaves no strange file


class _Versioned(msgspec.Struct):
    format: int


class Workspace:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._output = options.output.resolve()
        self.folder = self._output.with_name(f"{self._output.name}.headrace")
        self.store = self.folder / "batches"
        self.input = options.input
        self.requests = self.folder / "requests.jsonl"
        self.results = self.folder / "results"
        self.answers = self.folder / "answers.jsonl"  # the one file that may outlast a run
        self.new_answers = self.folder / "answers.draft"
        self.merged = self.folder / "merged"
        self._state_file = self.folder / "state.json"

    @contextlib.contextmanager
    def held(
        self, target: str, settings: bytes = b"", replaces: str | None = None
    ) -> Iterator[None]:
        """An earlier run carries on only if it had the same `settings`."""
        self._settings, self._replaces = settings, replaces
        fresh = SavedState(FORMAT, digest(self.input, settings), target)
        if not self._output.parent.is_dir():
            raise StartError(f"there is no folder {self._output.parent} for the output")
        self.folder.mkdir(mode=0o700, exist_ok=True)
        try:
            lock = FileLock(self.folder / "lock").acquire(blocking=False)
        except Timeout:
            raise StartError(f"another `headrace batch` is writing {self._output}") from None
        with lock:
            try:
                self.state = self._earlier_state(fresh) or fresh
                self.is_new = self.state is fresh
                if self.is_new:
                    self._state_file.unlink(missing_ok=True)
                    self._clear()
                self._check_output()
                yield
            finally:
                if not self._state_file.exists():
                    self._clear()
                    if not self.answers.exists():
                        shutil.rmtree(self.folder)

    def save(self) -> None:
        draft = self.folder / "state.draft"
        draft.write_bytes(msgspec.json.encode(self.state))
        _replace(draft, self._state_file)

    def require_same_input(self) -> None:
        if digest(self.input, self._settings) != self.state.input_sha256:
            raise StartError(f"{self.input} has changed: put it back, and run this again")

    def publish(self, has_failures: bool) -> None:
        self._check_output()  # the run may have taken days
        self.state.output_sha256 = digest(self.merged)
        self.save()
        _replace(self.merged, self._output)
        if is_table := self.new_answers.exists():
            _replace(self.new_answers, self.answers)
        self.abandon()
        if not (is_table and has_failures):
            self.answers.unlink(missing_ok=True)

    def abandon(self) -> None:
        self._state_file.unlink(missing_ok=True)

    def _clear(self) -> None:
        for path in set(self.folder.iterdir()) - {self.answers, self.folder / "lock"}:
            shutil.rmtree(path) if path.is_dir() else path.unlink()

    def _earlier_state(self, fresh: SavedState) -> SavedState | None:
        if not self._state_file.exists():
            return None
        state = decode_stored(self._state_file, self._state_file.read_bytes(), SavedState, FORMAT)
        if (state.input_sha256, state.target) == (fresh.input_sha256, fresh.target):
            return state
        if self._options.overwrite:
            return None
        other = "other input or options" if state.target == fresh.target else state.target
        raise StartError(
            f"{self.folder} holds an unfinished run with {other}: "
            "add --overwrite to discard it, or choose another -o"
        )

    def _check_output(self) -> None:
        output = self._output
        if not output.exists():
            return
        if output.samefile(self.input):
            raise StartError(f"{output} is both the input and the output")
        is_free = self._options.overwrite or not output.stat().st_size
        if is_free or digest(output) in (self.state.output_sha256, self._replaces):
            return
        if self._replaces:
            raise StartError(
                f"{output} has been changed since it was written, and a retry writes it anew. "
                "Copy it elsewhere if you want those changes, and add --overwrite."
            )
        retry = "--retry-failed to run its failed rows, or " * self.answers.exists()
        raise StartError(
            f"{output} exists: add {retry}--overwrite to replace it, or choose another -o"
        )


def decode_stored(path: Path, raw: bytes, kind: type[T], newest_format: int) -> T:
    try:
        if msgspec.json.decode(raw, type=_Versioned).format > newest_format:
            raise StartError(f"{path.parent} is from a newer Headrace: upgrade, or remove it")
        return msgspec.json.decode(raw, type=kind)
    except msgspec.DecodeError as error:
        raise StartError(f"cannot read {path}: {error}") from None


def digest(path: Path, suffix: bytes = b"") -> str:
    with path.open("rb") as file:
        state = hashlib.file_digest(file, "sha256")
    state.update(suffix)
    return state.hexdigest()


def _replace(draft: Path, path: Path) -> None:
    sync_to_disk(draft)
    draft.replace(path)
    sync_to_disk(path.parent)
