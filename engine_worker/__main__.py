"""Started by the front as `python -P -m engine_worker SETTINGS_FILE`."""

import os
import shutil
import signal
import sys
from pathlib import Path

import msgspec

from engine_worker.runtime.worker import run_worker
from shared.settings import WorkerSettings


def die_with_parent(socket_dir: str) -> None:
    """Ends the worker and its children when the front is gone. Call before any thread starts.

    The front holds the other end of standard input and never writes to it, so a read returns
    only when the front has died. A process does the waiting, because a thread could not act
    while the engine holds the GIL or is frozen.
    """
    if os.fork() != 0:
        return
    try:
        sys.stdin.buffer.read()
        shutil.rmtree(socket_dir, ignore_errors=True)
    finally:
        os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    settings = msgspec.json.decode(Path(sys.argv[1]).read_bytes(), type=WorkerSettings)
    die_with_parent(settings.socket_dir)
    sys.exit(run_worker(settings))
