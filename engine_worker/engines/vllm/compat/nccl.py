"""The link that TRL's client speaks: vLLM's rendezvous, and NCCL or Ascend's HCCL."""

import math

import torch
from vllm.distributed.utils import StatelessProcessGroup

from shared.weight_sync import Join


class NcclTransport:
    def __init__(self, device: torch.device, join: Join, rank: int) -> None:
        if device.type == "npu":
            from vllm_ascend.distributed.device_communicators.pyhccl import (
                PyHcclCommunicator as Communicator,
            )
        else:
            from vllm.distributed.device_communicators.pynccl import (
                PyNcclCommunicator as Communicator,
            )

        self._group = StatelessProcessGroup.create(
            join.host, join.port, rank, join.world_size, store_timeout=math.ceil(join.timeout)
        )
        self._communicator = Communicator(self._group, device=device)
        if self._communicator.disabled:  # its broadcast would then leave the buffer as it is
            raise RuntimeError(
                "vLLM cannot use NCCL here: it is missing or VLLM_DISABLE_PYNCCL is set"
            )
        self._device = device
        self._join = join

    def receive(self, shape: list[int], dtype: torch.dtype) -> torch.Tensor:
        tensor = torch.empty(shape, dtype=dtype, device=self._device)
        self._communicator.broadcast(tensor, src=self._join.world_size - 1)
        self._group.barrier(self._join.timeout)
        # The broadcast is only queued, and a trainer can still die before it has run.
        torch.get_device_module(self._device).synchronize(self._device)
        return tensor

    def close(self) -> None:
        if destroy := getattr(self._communicator, "destroy", None):  # Ascend's may have none
            destroy()
        del self._communicator, self._group
