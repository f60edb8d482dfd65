"""Chooses where a server's fronts keep request records, and holds that place for them."""

import contextlib
from pathlib import Path

from filelock import FileLock, Timeout

from gateway import log
from gateway.config.schema import ServerConfig
from gateway.config.values import state_dir
from gateway.supervisor.folders import PrivateFolder
from gateway.supervisor.messages import RecordPlace

DATABASE = "records.sqlite"
SHARED_MEMORY = Path("/dev/shm")
# A server that was just killed may hold the lock for a moment longer.
LOCK_WAIT_SECONDS = 0.2


def hold_records(config: ServerConfig, stack: contextlib.ExitStack) -> RecordPlace:
    if not config.memory.records_in_memory:
        folder = state_dir(config.general.state_dir) / "records"
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            stack.enter_context(FileLock(folder / "lock", LOCK_WAIT_SECONDS))
        except Timeout:
            cause = f"another server holds {folder}"
        except OSError as error:
            cause = f"{folder} cannot be used ({error.strerror})"
        else:
            return RecordPlace(str(folder / DATABASE), is_on_disk=True)
        log.warning(
            "Stored responses and answers for retries are kept in memory, as %s. "
            "To keep them on disk, give this server a --state-dir of its own",
            cause,
        )
    try:
        memory = PrivateFolder(SHARED_MEMORY)
    except OSError:
        log.warning("Records will not outlast their front, as there is no %s", SHARED_MEMORY)
        return RecordPlace()
    stack.callback(memory.close)
    return RecordPlace(str(memory.path / DATABASE))
