"""Started by a supervisor as `python -P -m engine_worker DESCRIPTOR`."""

import socket
import sys

from engine_worker.runtime.parent import die_with_parent
from engine_worker.runtime.worker import run_worker
from shared.frames import BlockingFrames

if __name__ == "__main__":
    die_with_parent()
    supervisor = socket.socket(fileno=int(sys.argv[1]))
    supervisor.set_inheritable(False)
    sys.exit(run_worker(BlockingFrames(supervisor)))
