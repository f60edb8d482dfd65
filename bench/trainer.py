"""A trainer's side of vLLM's routes for weight transfer, over gloo on loopback."""

import socket
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any, Self

import httpx
import torch

TIMEOUT = timedelta(seconds=60)

_distributed: Any = torch.distributed


def gloo_group(store: Any, rank: int, world_size: int) -> Any:
    gloo = _distributed.ProcessGroupGloo
    options = gloo._Options()
    options._timeout, options._devices = TIMEOUT, [gloo.create_device(hostname="127.0.0.1")]
    return gloo(store, rank, world_size, options)


class TransferTrainer:
    """It makes each call while it is in the collective."""

    def __init__(self, http: httpx.Client) -> None:
        self._http = http

    def call(self, route: str, **body: Any) -> httpx.Response:
        return self._http.post(f"/{route}", json=body)

    def join(self) -> Self:
        size = self._http.get("/get_world_size").json()["world_size"] + 1
        listener = socket.create_server(("127.0.0.1", 0))
        host, port = listener.getsockname()
        info = {"master_address": host, "master_port": port, "rank_offset": 1, "world_size": size}
        with ThreadPoolExecutor() as calls:
            joined = calls.submit(self.call, "init_weight_transfer_engine", init_info=info)
            store = _distributed.TCPStore(
                *(host, port, size, True, TIMEOUT),
                master_listen_fd=listener.detach(),
                use_libuv=False,
            )
            self._group = gloo_group(store, 0, size)
        joined.result().raise_for_status()
        return self

    def send(self, tensors: Mapping[str, torch.Tensor], is_listed: bool = True) -> httpx.Response:
        info = {
            "names": list(tensors),
            "dtype_names": [str(t.dtype).removeprefix("torch.") for t in tensors.values()],
            "shapes": [tensor.shape for tensor in tensors.values()],
        }
        with ThreadPoolExecutor() as calls:
            sent = calls.submit(self.call, "update_weights", update_info=info if is_listed else {})
            for tensor in tensors.values():
                self._group.broadcast(tensor.data, 0).wait()
        return sent.result()

    def update(self, tensors: Mapping[str, torch.Tensor], **finish: Any) -> None:
        self.call("start_weight_update").raise_for_status()
        self.send(tensors).raise_for_status()
        self.call("finish_weight_update", **finish).raise_for_status()
