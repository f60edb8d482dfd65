"""The transport between a trainer and one rank. vLLM's package has the NCCL form."""

import socket
from datetime import timedelta
from typing import Any, Protocol

import torch

from shared.weight_sync import Join


class Transport(Protocol):
    """Built from a `Join` and a rank. Every call raises when the `Join`'s timeout passes."""

    def receive(self, shape: list[int], dtype: torch.dtype) -> torch.Tensor:
        """The trainer's broadcast, and then a barrier."""

    def close(self) -> None: ...


class GlooTransport:
    def __init__(self, join: Join, rank: int) -> None:
        distributed: Any = torch.distributed
        timeout = timedelta(seconds=join.timeout)
        # Left to itself, the store would listen on every interface.
        listener = socket.create_server((join.host, join.port)).detach() if rank == 0 else None
        store = distributed.TCPStore(
            join.host,
            join.port,
            join.world_size,
            is_master=rank == 0,
            timeout=timeout,
            master_listen_fd=listener,
            use_libuv=False,
        )
        gloo = distributed.ProcessGroupGloo
        options = gloo._Options()
        options._timeout, options._devices = timeout, [gloo.create_device(hostname=join.host)]
        self._group = gloo(store, rank, join.world_size, options)
        self._trainer = join.world_size - 1

    def receive(self, shape: list[int], dtype: torch.dtype) -> torch.Tensor:
        tensor = torch.empty(shape, dtype=dtype)
        self._group.broadcast(tensor, self._trainer).wait()
        self._group.barrier().wait()
        return tensor

    def close(self) -> None:
        del self._group  # its sockets and the store's go with it
