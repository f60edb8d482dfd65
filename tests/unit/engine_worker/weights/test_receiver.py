"""The receiver, when it cannot keep what it is sent."""

import contextlib
import resource
from types import SimpleNamespace

import torch

from engine_worker.weights.copies import Copies, read_index
from engine_worker.weights.receiver import WeightReceiver
from shared.weight_sync import Commit, Describe, Join, Receive, TensorSpec


@contextlib.contextmanager
def small_disk():
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**22, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_without_room_it_takes_every_broadcast_and_keeps_the_last_copy(tmp_path):
    taken = []

    def receive(tensors, sender, keep):
        for spec in tensors:
            taken.append(spec.name)
            keep(spec.name, torch.zeros(spec.shape))

    receiver = WeightReceiver(Copies(tmp_path), lambda _: SimpleNamespace(receive=receive))
    small, large = TensorSpec("small", "float32", [1]), TensorSpec("large", "float32", [2**21])
    for command in (
        Join("gloo", "", 0, 1, 2, 1, ""),
        Receive([small], 0, "", True),
        Commit("a", ""),
    ):
        assert receiver.handle(command).trouble is None
    with small_disk():
        failed = receiver.handle(Receive([large, small], 0, "a", is_first=True))
    assert (f"no copy can be kept in {tmp_path}" in failed.trouble, failed.has_left) == (
        True,
        False,
    )
    assert taken == ["small", "large", "small"]
    assert receiver.handle(Receive([small], 0, "a", is_first=False)).trouble
    assert receiver.handle(Describe()).names == []
    assert ([*tmp_path.iterdir()], [*read_index(tmp_path / "a")]) == ([tmp_path / "a"], ["small"])
