"""The link between a trainer and the receiver. vLLM's package has the NCCL form."""

import socket
from collections.abc import Callable
from datetime import timedelta
from typing import Any, Protocol

import torch

from shared.weight_sync import Join, TensorSpec

Keep = Callable[[str, torch.Tensor], None]


class Transport(Protocol):
    """Built from a `Join`."""

    def receive(self, tensors: list[TensorSpec], sender: int, keep: Keep) -> None:
        """A tensor's memory may be used again once `keep` has returned."""

    def close(self) -> None: ...


class GlooTransport:
    """Every call raises when the `Join`'s timeout passes."""

    def __init__(self, join: Join) -> None:
        distributed: Any = torch.distributed
        timeout, is_master = timedelta(seconds=join.timeout), join.rank == 0
        # Left to itself, the store would listen on every interface.
        listener = socket.create_server((join.host, join.port)).detach() if is_master else None
        store = distributed.TCPStore(
            join.host,
            join.port,
            join.world_size,
            is_master=is_master,
            timeout=timeout,
            master_listen_fd=listener,
            use_libuv=False,
        )
        gloo = distributed.ProcessGroupGloo
        options = gloo._Options()
        options._timeout, options._devices = timeout, [gloo.create_device(hostname=join.own_host)]
        self._group = gloo(store, join.rank, join.world_size, options)
        self._has_barriers = join.has_barriers

    def receive(self, tensors: list[TensorSpec], sender: int, keep: Keep) -> None:
        for spec in tensors:
            tensor = torch.empty(spec.shape, dtype=getattr(torch, spec.dtype))
            if tensor.is_floating_point():  # gloo lets a shorter broadcast pass in silence
                tensor.fill_(torch.nan)
            self._group.broadcast(tensor, sender).wait()
            if self._has_barriers:
                self._group.barrier().wait()
            keep(spec.name, tensor)

    def close(self) -> None:
        del self._group  # its sockets and the store's go with it
