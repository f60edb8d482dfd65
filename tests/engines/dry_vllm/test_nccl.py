"""The receiver's NCCL form, against vLLM's own trainer, with stand-ins for NCCL and CUDA."""

import os
import pickle
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from safetensors.torch import load_file
from vllm.distributed.utils import StatelessProcessGroup
from vllm.distributed.weight_transfer import nccl_common, packed_tensor

from engine_worker.engines.vllm.compat.nccl import NcclTransport
from engine_worker.weights.copies import Copies, read_index
from engine_worker.weights.receiver import WeightReceiver
from shared.weight_sync import Commit, Join, Packing, Receive, TensorSpec
from tests.support.gloo_for_nccl import GlooCommunicator, gloo_for_nccl
from tests.support.trainer import free_port

HOST = "127.0.0.1"
# Of sizes that need padding, and one is larger than a buffer.
TENSORS = {"a": torch.rand(3, 6).bfloat16(), "b": torch.rand(300), "c": torch.rand(7, 2)}
SPECS = [TensorSpec(n, str(t.dtype)[6:], list(t.shape)) for n, t in TENSORS.items()]


@pytest.fixture
def link(tmp_path, monkeypatch):
    monkeypatch.setattr(packed_tensor, "_get_streams", lambda _, count: [MagicMock()] * count)
    for owner, name in ((torch.cuda, "stream"), (torch, "Event"), (torch.Tensor, "record_stream")):
        monkeypatch.setattr(owner, name, MagicMock())
    receiver, port = WeightReceiver(Copies(tmp_path), NcclTransport), free_port()

    def kept():
        assert not receiver.handle(Commit("copy", "")).trouble
        return {name: load_file(file)[name] for name, file in read_index(tmp_path / "copy").items()}

    with gloo_for_nccl(), ThreadPoolExecutor(1) as thread:

        def tell(command):
            return thread.submit(receiver.handle, command)

        def join(rank, **options):
            return tell(Join("nccl", HOST, port, rank, 2, 30, "", **options))

        yield SimpleNamespace(port=port, join=join, tell=tell, kept=kept)


@pytest.mark.parametrize("packing", [None, Packing(256, 2)])
def test_vllms_broadcasts_arrive(link, packing):
    joined = link.join(1, packing=packing)
    group = nccl_common.stateless_init_process_group(HOST, link.port, 0, 2, 0)
    received = link.tell(Receive(SPECS, 0, "", is_first=True))
    if packing:
        packed_tensor.packed_nccl_broadcast_producer(
            iter(TENSORS.items()), group, 0, lambda item: item[1], packing.buffer_bytes
        )
    for tensor in () if packing else TENSORS.values():
        group.broadcast(tensor, 0)
    assert (joined.result().trouble, received.result().trouble) == (None, None)
    torch.testing.assert_close(link.kept(), TENSORS, rtol=0, atol=0)


def test_the_broadcasts_and_barriers_of_trl_0_21_arrive(link):
    link.join(0, has_barriers=True)
    group = GlooCommunicator(StatelessProcessGroup.create(HOST, link.port, 1, 2), 0)
    for spec in SPECS:
        received = link.tell(Receive([spec], 1, "", is_first=spec is SPECS[0]))
        group.broadcast(TENSORS[spec.name], 1)
        group.group.barrier()
        assert received.result().trouble is None
    torch.testing.assert_close(link.kept(), TENSORS, rtol=0, atol=0)


def test_a_pickled_object_in_place_of_the_id_is_not_built(link, tmp_path):
    class Folder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "built"),)

    joined = link.join(1)
    (group := StatelessProcessGroup.create(HOST, link.port, 0, 2)).broadcast_obj(Folder(), 0)
    assert "pickled posix.mkdir" in joined.result().trouble
    assert not (tmp_path / "built").exists()
    pickle.loads(group.store.get("broadcast_from/0/0"))
    assert (tmp_path / "built").exists()
