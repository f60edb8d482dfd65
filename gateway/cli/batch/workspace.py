"""The folder beside the output that lets the same command carry on."""

import contextlib
import hashlib
import shutil
from collections.abc import Iterator
from pathlib import Path

import msgspec
from filelock import FileLock, Timeout

from gateway.cli.batch.options import Options
from shared.disk import sync_to_disk
from shared.errors import StartError

FORMAT = 1


class SavedState(msgspec.Struct):
    format: int
    input_sha256: str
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
        self.results = self.folder / "results"
        self.merged = self.folder / "merged"
        self._state_file = self.folder / "state.json"

    @contextlib.contextmanager
    def held(self, target: str) -> Iterator[None]:
        fresh = SavedState(FORMAT, _digest(self._options.input), target)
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
                    shutil.rmtree(self.store, ignore_errors=True)
                self._check_output()
                yield
            finally:
                if not self._state_file.exists():
                    shutil.rmtree(self.folder)

    def save(self) -> None:
        draft = self.folder / "state.draft"
        draft.write_bytes(msgspec.json.encode(self.state))
        _replace(draft, self._state_file)

    def require_same_input(self) -> None:
        if _digest(self._options.input) != self.state.input_sha256:
            raise StartError(f"{self._options.input} has changed: put it back, and run this again")

    def publish(self) -> None:
        self._check_output()  # the run may have taken days
        self.state.output_sha256 = _digest(self.merged)
        self.save()
        _replace(self.merged, self._output)
        self.abandon()

    def abandon(self) -> None:
        self._state_file.unlink(missing_ok=True)

    def _earlier_state(self, fresh: SavedState) -> SavedState | None:
        if not self._state_file.exists():
            return None
        try:
            raw = self._state_file.read_bytes()
            if msgspec.json.decode(raw, type=_Versioned).format > FORMAT:
                raise StartError(f"{self.folder} is from a newer Headrace: upgrade, or remove it")
            state = msgspec.json.decode(raw, type=SavedState)
        except msgspec.DecodeError as error:
            raise StartError(f"cannot read {self._state_file}: {error}") from None
        if (state.input_sha256, state.target) == (fresh.input_sha256, fresh.target):
            return state
        if self._options.overwrite:
            return None
        other = "other input" if state.target == fresh.target else state.target
        raise StartError(
            f"{self.folder} holds an unfinished run with {other}: "
            "add --overwrite to discard it, or choose another -o"
        )

    def _check_output(self) -> None:
        output = self._output
        if not output.exists():
            return
        if output.samefile(self._options.input):
            raise StartError(f"{output} is both the input and the output")
        is_free = self._options.overwrite or not output.stat().st_size
        if not is_free and _digest(output) != self.state.output_sha256:
            raise StartError(
                f"{output} exists: add --overwrite to replace it, or choose another -o"
            )


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _replace(draft: Path, path: Path) -> None:
    sync_to_disk(draft)
    draft.replace(path)
    sync_to_disk(path.parent)
