"""Started by a supervisor as `python -P -m engine_worker.receiver DESCRIPTOR`.

A trainer forms its group once, and the loss of any rank breaks it. So the server's one rank is this
process, which runs no model and outlasts both workers and fronts.
"""

import contextlib
import socket
import sys
from pathlib import Path

from engine_worker.runtime.parent import die_with_parent
from engine_worker.weights.copies import Copies
from engine_worker.weights.receiver import WeightReceiver
from engine_worker.weights.transport import GlooTransport, Transport
from shared.frames import BlockingFrames
from shared.weight_sync import Join, ToReceiver


def open_transport(join: Join) -> Transport:
    if join.transport == "gloo":
        return GlooTransport(join)
    from engine_worker.engines.vllm.compat.nccl import NcclTransport

    return NcclTransport(join)


def serve(listener: socket.socket) -> None:
    receiver = WeightReceiver(Copies(Path(listener.getsockname()).parent), open_transport)
    while True:
        with listener.accept()[0] as connection, contextlib.suppress(EOFError, ConnectionError):
            front = BlockingFrames(connection)
            front.send(receiver.handle(front.receive(ToReceiver)))


if __name__ == "__main__":
    die_with_parent()
    serve(socket.socket(fileno=int(sys.argv[1])))
