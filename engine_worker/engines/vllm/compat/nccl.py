"""The link that trainers speak to vLLM: its rendezvous, and NCCL or Ascend's HCCL."""

import io
import math
import pickle
from typing import Any

import torch
from vllm.distributed.device_communicators.pynccl_wrapper import ncclUniqueId
from vllm.distributed.utils import StatelessProcessGroup
from vllm.platforms import current_platform

from engine_worker.engines.vllm.compat.checks import require
from engine_worker.weights.transport import Keep
from shared.weight_sync import Join, TensorSpec

_BARRIER_KEYS = ("arrival_", "departure_")  # whose values vLLM does not read


class NcclTransport:
    def __init__(self, join: Join) -> None:
        if current_platform.device_type == "npu":
            from vllm_ascend.distributed.device_communicators.pyhccl import (
                PyHcclCommunicator as Communicator,
            )
        else:
            from vllm.distributed.device_communicators.pynccl import (
                PyNcclCommunicator as Communicator,
            )

        self._join = join
        self._device = torch.device(current_platform.device_type, 0)
        self._group = group = StatelessProcessGroup.create(
            join.host, join.port, join.rank, join.world_size, store_timeout=math.ceil(join.timeout)
        )
        require(group, "store")
        group.store = _CheckedStore(group.store)
        self._communicator = Communicator(group, device=self._device)
        if self._communicator.disabled:  # its broadcast would then leave the buffer as it is
            raise RuntimeError(
                "vLLM cannot use NCCL here: it is missing or VLLM_DISABLE_PYNCCL is set"
            )

    def receive(self, tensors: list[TensorSpec], sender: int, keep: Keep) -> None:
        specs = [(spec.name, (spec.shape, getattr(torch, spec.dtype))) for spec in tensors]

        def keep_all(unpacked: list[tuple[str, torch.Tensor]]) -> None:
            for name, tensor in unpacked:
                keep(name, tensor)

        if packing := self._join.packing:
            # The layout of the buffers differs between vLLM's versions.
            from vllm.distributed.weight_transfer.packed_tensor import (
                packed_nccl_broadcast_consumer,
            )

            packed_nccl_broadcast_consumer(
                *(iter(specs), self._communicator, sender, keep_all),
                buffer_size_bytes=packing.buffer_bytes,
                num_buffers=packing.buffers,
                device=self._device,
            )
        else:
            for name, (shape, dtype) in specs:
                keep(name, self._receive_one(shape, dtype, sender))
        if not self._join.has_barriers:  # which come with a call for each tensor
            torch.accelerator.empty_cache()  # the GPU is a replica's

    def close(self) -> None:
        if destroy := getattr(self._communicator, "destroy", None):  # Ascend's may have none
            destroy()
        del self._communicator, self._group

    def _receive_one(self, shape: list[int], dtype: torch.dtype, sender: int) -> torch.Tensor:
        tensor = torch.empty(shape, dtype=dtype, device=self._device)
        self._communicator.broadcast(tensor, src=sender)
        if self._join.has_barriers:
            self._group.barrier(self._join.timeout)
        # The broadcast is only queued, and a trainer can still die before it has run.
        torch.get_device_module(self._device).synchronize(self._device)
        return tensor


class _CheckedStore:
    """vLLM unpickles what it gets from the store, to which any peer can write."""

    def __init__(self, store: Any) -> None:
        self._store = store

    def __getattr__(self, name: str) -> Any:
        return getattr(self._store, name)

    def get(self, key: str) -> bytes:
        value: bytes = self._store.get(key)
        if key.startswith(_BARRIER_KEYS):
            return value
        read = _IdReader(io.BytesIO(value)).load()
        if not isinstance(read, bytes):
            raise pickle.UnpicklingError("the trainer sent something other than NCCL's id")
        return pickle.dumps(ncclUniqueId.from_buffer_copy(read))


class _IdReader(pickle.Unpickler):
    """Gives the bytes of a pickled id, and imports nothing."""

    def find_class(self, module: str, name: str) -> Any:
        if name == ncclUniqueId.__name__:
            return name
        if (module, name) == ("_ctypes", "_unpickle"):
            return lambda kind, state: state[1]
        raise pickle.UnpicklingError(f"the trainer sent a pickled {module}.{name}")
