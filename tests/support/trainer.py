"""A trainer's side of a weight update, over gloo."""

import socket

import torch
from torch.distributed import TCPStore
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from bench.trainer import TIMEOUT, gloo_group
from tests.support.smollm import END, MODEL, VOCABULARY


def tiny_model(seed):
    """Its weights are large, so that each seed gives other answers, with no near ties."""
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        max_position_embeddings=8192,
        tie_word_embeddings=True,
        initializer_range=0.3,
        eos_token_id=END,
    )
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(config).eval()


def save_tiny_model(folder):
    tiny_model(0).save_pretrained(folder)
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
    return str(folder)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Trainer:
    """It calls the routes of TRL 0.21."""

    def __init__(self, server):
        self._http = server.http
        self._port = free_port()
        self.group = None

    def call(self, route, **body):
        return self._http.post(f"/{route}/", json=body)

    def announce_join(self, **changes):
        self._rank = self._http.get("/get_world_size/").json()["world_size"]
        body = {"host": "0.0.0.0", "port": self._port, "world_size": self._rank + 1}
        return self.call("init_communicator", **{"client_device_uuid": "", **body, **changes})

    def join(self):
        self.group = None
        self.announce_join().raise_for_status()
        store = TCPStore("127.0.0.1", self._port, self._rank + 1, timeout=TIMEOUT)
        self.group = gloo_group(store, self._rank, self._rank + 1)
        return self

    def announce(self, name, tensor):
        return self.call(
            "update_named_param", name=name, dtype=str(tensor.dtype), shape=tensor.shape
        )

    def send(self, tensors):
        for name, tensor in tensors:
            self.announce(name, tensor).raise_for_status()
            self.group.broadcast(tensor.data, self._rank).wait()
            self.group.barrier().wait()

    def update(self, model):
        self.send(model.named_parameters())
        assert self.call("reset_prefix_cache").json()["message"].endswith("True")
