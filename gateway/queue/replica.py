"""The queue's view of one ready worker."""

from collections.abc import Callable

from gateway.queue.job import Job
from shared.wire import Command, Hello, Load

# Jobs sent per slot. The surplus waits in the engine, which refills a slot with no round trip.
WINDOW_PER_SLOT = 2


class Replica:
    def __init__(self, hello: Hello, send: Callable[[Command], None]) -> None:
        self.send = send
        self.weights_epoch = hello.weights_epoch
        self.load = Load(hello.capabilities.max_num_seqs, 0.0)
        self.running: dict[int, Job] = {}
        self.window = WINDOW_PER_SLOT * hello.capabilities.max_num_seqs

    @property
    def room(self) -> int:
        return self.window - len(self.running)

    def take(self, job: Job) -> None:
        job.attempt += 1
        job.weights_epoch = self.weights_epoch
        self.running[job.id] = job
