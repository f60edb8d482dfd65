"""Started by a supervisor as `python -P -m engine_worker DESCRIPTOR`."""

import os
import signal
import socket
import sys

from engine_worker.runtime.worker import run_worker
from shared.frames import BlockingFrames


def die_with_parent() -> None:
    """Ends the worker and its children with the supervisor. Call before any thread starts.

    The supervisor holds the other end of standard input and never writes to it, so a read returns
    only when the supervisor has died. A process does the waiting, because a thread could not act
    while the engine holds the GIL or is frozen.
    """
    if os.fork() != 0:
        return
    try:
        sys.stdin.buffer.read()
    finally:
        os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    die_with_parent()
    supervisor = socket.socket(fileno=int(sys.argv[1]))
    supervisor.set_inheritable(False)
    sys.exit(run_worker(BlockingFrames(supervisor)))
