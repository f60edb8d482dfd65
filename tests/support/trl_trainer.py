"""TRL's own client, as a training step uses it: `trl_trainer.py PORT PROMPTS_AS_JSON`.

It prints the answers before and after an update. Only its GPU and its NCCL are stood in for.
"""

import importlib
import json
import sys
from types import SimpleNamespace

import torch

from bench.trainer import gloo_group
from tests.support.trainer import free_port, tiny_model

# Beside transformers 5, TRL takes every package for installed.
importlib.import_module("trl.import_utils")._vllm_ascend_available = False
vllm_client = importlib.import_module("trl.extras.vllm_client")


class GlooCommunicator:
    def __init__(self, rendezvous, device):
        self._gloo = gloo_group(rendezvous.store, rendezvous.rank, rendezvous.world_size)
        self.group = SimpleNamespace(barrier=lambda: self._gloo.barrier().wait())

    def broadcast(self, tensor, src):
        self._gloo.broadcast(tensor, src).wait()


vllm_client.PyNcclCommunicator = GlooCommunicator
torch.cuda.get_device_properties = lambda device: SimpleNamespace(uuid="")

client = vllm_client.VLLMClient(server_port=int(sys.argv[1]), group_port=free_port())
options = {"prompts": json.loads(sys.argv[2]), "temperature": 0, "max_tokens": 8}
before = client.generate(**options)
client.init_communicator()
client.update_model_params(tiny_model(1))
client.reset_prefix_cache()
print(json.dumps([before, client.generate(**options)]))
