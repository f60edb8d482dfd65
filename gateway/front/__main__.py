"""Started by a supervisor as `python -P -m gateway.front`, with the descriptors that it passes."""

import ctypes
import os
import signal
import socket
import sys
from functools import partial

import uvloop

from gateway.front.run import run_front
from gateway.telemetry.logs import exit_after_log, start_child_logging

_PR_SET_PDEATHSIG = 1


def main() -> None:
    # A front also ends when its socket to the supervisor closes, but not if it is frozen or stuck.
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    control, listener, for_log, for_output = descriptors = list(map(int, sys.argv[1:]))
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    start_log = partial(start_child_logging, for_log=for_log, for_output=for_output)
    sockets = socket.socket(fileno=control), socket.socket(fileno=listener)
    exit_after_log(uvloop.run(run_front(*sockets, start_log)))


if __name__ == "__main__":
    main()
