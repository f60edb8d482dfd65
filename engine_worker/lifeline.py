"""Ends the worker and all its children when the front is gone, even by SIGKILL."""

import os
import shutil
import signal
import sys


def die_with_front(socket_dir: str) -> None:
    """Call before any thread starts.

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
