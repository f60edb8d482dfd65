"""Stands in for NCCL and for CUDA's streams, under vLLM's own code for weight transfer."""

import contextlib
from unittest.mock import MagicMock, patch

import torch
from vllm.distributed.device_communicators import pynccl, pynccl_wrapper

from bench.trainer import gloo_group

UNIQUE_ID = bytes(range(128))


class GlooCommunicator:
    disabled = False

    def __init__(self, group, device):
        self.group, self.rank, self.device = group, group.rank, torch.device("cpu")
        own = pynccl_wrapper.ncclUniqueId.from_buffer_copy(UNIQUE_ID) if self.rank == 0 else None
        assert bytes(group.broadcast_obj(own, src=0)) == UNIQUE_ID
        store = getattr(group.store, "_store", group.store)
        self._gloo = gloo_group(store, group.rank, group.world_size)

    def broadcast(self, tensor, src, stream=None):
        self._gloo.broadcast(tensor.detach(), src).wait()

    def destroy(self):
        del self._gloo


@contextlib.contextmanager
def gloo_for_nccl():
    streams = dict.fromkeys(["current_stream", "device_index", "empty_cache"], MagicMock())
    with (
        patch.object(pynccl, "PyNcclCommunicator", GlooCommunicator),
        patch.multiple(torch.accelerator, current_device_index=lambda: 0, **streams),
    ):
        yield
