"""The adapters that an engine has. Each is loaded by the first job that names it.

The engine reads a copy, as it may read the files again at any time, and a trainer overwrites them.
"""

import itertools
import shutil
import threading
from collections import Counter
from collections.abc import Callable, Collection
from concurrent.futures import Future
from pathlib import Path
from typing import cast

from engine_worker.engines.protocol import AdaptableEngine, Engine
from engine_worker.weights.download import adapter_folder
from shared.adapters import AdapterFiles, copy_adapter
from shared.errors import ErrorCode, RequestError, StartError, invalid

# Beyond these, those that were used longest ago are dropped once they have no jobs.
MAX_KEPT = 32

OnLoop = Callable[[], None]


class Adapters:
    def __init__(self, engine: Engine, folder: Path, on_loop: Callable[[OnLoop], None]) -> None:
        """`on_loop` has the loop's thread call a function, after the commands that it now has."""
        self.unwanted: set[str] = set()
        self._engine = cast(AdaptableEngine, engine)
        self._folders = (folder / str(number) for number in itertools.count())
        self._on_loop = on_loop
        self._loaded: dict[str, Path] = {}  # by digest, with the one used last at the end
        self._holds = Counter[str]()  # of jobs that are on their way to the loop
        self._lock = threading.Lock()

    def load_configured(self, sources: dict[str, str]) -> None:
        """At the start. These stay, under their names."""
        for name, source in sources.items():
            try:
                self._require_enabled()
                copy_adapter(adapter_folder(source), copy := next(self._folders))
                self._engine.load_adapter(name, copy)
            except Exception as error:
                raise StartError(f"cannot load --lora-modules {name}={source}: {error}") from error

    # These run on the intake's threads.

    def hold(self, digest: str) -> bool:
        """False if it is not loaded. Otherwise it stays until `release`."""
        with self._lock:
            if digest not in self._loaded:
                return False
            self._loaded[digest] = self._loaded.pop(digest)
            self._holds[digest] += 1
            return True

    def release(self, digest: str) -> None:
        def let_go() -> None:
            with self._lock:
                self._holds -= Counter([digest])

        self._on_loop(let_go)

    def forget(self, digest: str) -> None:
        """It goes when its jobs have ended. That is always safe, as a later job loads it again."""
        self._on_loop(lambda: self.unwanted.update({digest} & self._loaded.keys()))

    def fetch(self, files: AdapterFiles) -> None:
        """Load it and hold it. Only one thread may load. Raises `RequestError`."""
        if self.hold(files.digest):
            return None
        for source in files.sources:
            try:
                digest, _, copy = self._copy(source)
            except RequestError:
                continue
            if digest == files.digest:
                return self._load(digest, copy)
            shutil.rmtree(copy)
        message = "The adapter's files have changed or gone since it was loaded. Load it again."
        raise RequestError(ErrorCode.WEIGHTS_CHANGED, message)

    def fetch_new(self, source: str) -> tuple[str, Path]:
        """Likewise, with whatever the files now are. Gives their digest, and their folder."""
        digest, folder, copy = self._copy(source)
        if self.hold(digest):
            shutil.rmtree(copy)
        else:
            self._load(digest, copy)
        self._on_loop(lambda: self.unwanted.discard(digest))
        return digest, folder

    def _copy(self, source: str) -> tuple[str, Path, Path]:
        copy = next(self._folders)
        try:
            return copy_adapter(folder := adapter_folder(source), copy), folder, copy
        except Exception as error:  # the hub has many kinds
            shutil.rmtree(copy, ignore_errors=True)
            raise _refusal(error) from error

    def _load(self, digest: str, copy: Path) -> None:
        outcome = Future[Exception | None]()

        def load() -> None:
            try:
                self._require_enabled()
                self._engine.load_adapter(digest, copy)
            except Exception as error:
                return outcome.set_result(error)
            with self._lock:
                self._loaded[digest] = copy
                self._holds[digest] += 1
                self.unwanted.update(list(self._loaded)[:-MAX_KEPT])
            return outcome.set_result(None)

        self._on_loop(load)
        if error := outcome.result():
            shutil.rmtree(copy, ignore_errors=True)
            raise _refusal(error) from error

    def _require_enabled(self) -> None:
        if not self._engine.capabilities.max_loras:
            raise ValueError(f"the {self._engine.capabilities.engine} engine takes none here")

    # This runs on the loop's thread.

    def drop_unwanted(self, in_use: Collection[str | None]) -> None:
        with self._lock:
            free = {d for d in self.unwanted if d not in in_use and d not in self._holds}
            copies = {digest: self._loaded.pop(digest) for digest in free}
        self.unwanted -= free
        for digest, copy in copies.items():
            self._engine.drop_adapter(digest)
            shutil.rmtree(copy, ignore_errors=True)


def _refusal(error: Exception) -> RequestError:
    reason = " ".join(str(error).split())[:500].rstrip(".") or type(error).__name__
    return invalid("lora_path", f"The adapter cannot be loaded: {reason}.")
