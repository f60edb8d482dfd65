"""Ties a process's life to its supervisor's."""

import os
import signal
import sys


def die_with_parent() -> None:
    """Ends the process and its children with the supervisor. Call before any thread starts.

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
