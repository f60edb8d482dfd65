"""Chooses where a server's fronts keep their databases, and holds those places for them."""

import contextlib
import functools
import os
from pathlib import Path

from filelock import FileLock, Timeout

from gateway import log
from gateway.config.schema import ServerConfig
from gateway.config.values import state_dir
from gateway.supervisor.folders import PrivateFolder
from gateway.supervisor.messages import Databases

RECORDS, USAGE = Path("records/records.sqlite"), Path("usage/usage.sqlite")
MODELS = "models"
SHARED_MEMORY = Path("/dev/shm")
# A server that was just killed may hold the lock for a moment longer.
LOCK_WAIT_SECONDS = 0.2


def hold_databases(config: ServerConfig, temporary: Path, stack: contextlib.ExitStack) -> Databases:
    """`temporary` is a folder that goes when the server does."""

    @functools.cache
    def memory() -> Path | None:
        with contextlib.suppress(OSError):
            return stack.enter_context(contextlib.closing(PrivateFolder(SHARED_MEMORY))).path
        return None

    named, unheld = config.general.state_dir, {}
    records, usage = state_dir(named) / RECORDS, state_dir(named) / USAGE
    is_on_disk = not config.memory.records_in_memory
    if is_on_disk and (cause := _hold(records.parent, stack)):
        unheld["stored responses and answers for retries"], is_on_disk = cause, False
    if cause := _hold(usage.parent, stack):
        unheld["usage and budgets"], usage = cause, (memory() or temporary) / USAGE.name
    models = named / MODELS if named else temporary / MODELS
    if named and (cause := _hold(models, stack)):
        unheld["added models and adapters"], models = cause, temporary / MODELS
    for what, cause in unheld.items():
        log.warning(
            "%s are kept in memory, as %s. To keep them on disk, give this server a --state-dir "
            "of its own",
            *(what.capitalize(), cause),
        )
    if not is_on_disk:
        records = folder / RECORDS.name if (folder := memory()) else Path(":memory:")
        if not folder:
            log.warning("Records will not outlast their front, as there is no %s", SHARED_MEMORY)
    return Databases(
        str(usage), str(records), is_on_disk, folder_for_keys(config), str(models.absolute())
    )


def folder_for_keys(config: ServerConfig) -> str | None:
    """A default folder that cannot be searched, as in many containers, stops no server."""
    folder = state_dir(named := config.general.state_dir)
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    return str(folder) if named or os.access(nearest, os.X_OK) else None


def _hold(folder: Path, stack: contextlib.ExitStack) -> str | None:
    """Why it cannot."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        stack.enter_context(FileLock(folder / "lock", LOCK_WAIT_SECONDS))
    except Timeout:
        return f"another server holds {folder}"
    except OSError as error:
        return f"{folder} cannot be used ({error.strerror})"
    return None
