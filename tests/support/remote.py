"""Fronts and remote workers."""

from gateway.workers.keys import write_keys
from tests.support.server import Command, Server, wait_for


class Spread:
    def __init__(self, stack, folder):
        self._stack = stack
        self.front_key, self.worker_key = write_keys(folder)
        self.address = "tcp://127.0.0.1:0"  # the last front's

    @property
    def port(self):
        return int(self.address.rpartition(":")[2])

    def front(self, *flags, model="echo", **options):
        link = ["--replicas", 0, "--accept-workers", self.address, "--link-key", self.front_key]
        front = self._stack.enter_context(Server(*filter(None, [model]), *link, *flags, **options))
        self.address = front.wait_for_log(r"Accepting workers on (tcp://[\d.:]+)")[1]
        return front.wait_until_listening()

    def worker(self, *flags, model="echo", **options):
        link = ["--connect", self.address, "--link-key", self.worker_key]
        return self._stack.enter_context(Command("worker", model, *link, *flags, **options))


def wait_for_states(front, *states, seconds=60):
    wait_for(lambda: sorted(state for state, _ in front.replicas) == sorted(states), seconds)
