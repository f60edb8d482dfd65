"""A worker's part in a weight update."""

import time
from pathlib import Path
from typing import cast

from engine_worker import log
from engine_worker.engines.protocol import Engine, TrainableEngine
from shared.weight_sync import (
    CopyCheckpoint,
    LoadWeights,
    ResetCache,
    SyncCommand,
    Synced,
    WeightVersion,
)


class _CopyError(Exception):
    """The model is as it was."""


class Weights:
    def __init__(self, engine: Engine, folder: Path) -> None:
        self.loaded = ""  # the id of a copy
        self._engine = cast(TrainableEngine, engine)
        self._folder = folder

    def handle(self, command: SyncCommand, session: int) -> Synced:
        """All but a copy are for the loop's thread. A failed load raises: the model is in doubt."""
        answer = Synced(session)
        try:
            match command:
                case CopyCheckpoint():
                    answer.digest = self._copy(command.source, command.id, command.latest)
                case LoadWeights(version, replaces):
                    if version.id != self.loaded and (replaces or not self.loaded):
                        self._load(version)
                case ResetCache():
                    if not self._engine.reset_cache():
                        answer.trouble = "running requests hold part of the cache"
        except _CopyError as error:
            answer.trouble = str(error)
        answer.weights = self.loaded
        return answer

    def _load(self, version: WeightVersion) -> None:
        began, copy = time.monotonic(), self._folder / version.id
        if version.source:
            self._copy(version.source, version.id, wanted_digest=version.digest)
        if not copy.is_dir():
            raise _CopyError(f"the copy {copy} has gone")
        self._engine.load_weights(copy)
        if not self._engine.reset_cache():
            raise RuntimeError("the cache of the earlier weights cannot be emptied")
        self.loaded = version.id
        log.debug(
            "Loaded version %r of the weights in %.2f s", version.label, time.monotonic() - began
        )

    def _copy(self, source: str, copy: str, latest: str = "", wanted_digest: str = "") -> str:
        from engine_worker.weights.copies import Copies, Index  # a custom engine may have no torch

        def check(index: Index, digest: str) -> None:
            if wanted_digest not in ("", digest):
                raise ValueError(f"{source} has changed since the update")
            self._engine.checkpoint.check(index, Path(source))

        try:
            return Copies(self._folder).copy_checkpoint(Path(source), copy, latest, check)
        except Exception as error:  # anything may be in the folder
            raise _CopyError(" ".join(str(error).split())[:500].rstrip(".")) from error
