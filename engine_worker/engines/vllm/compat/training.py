"""What vLLM mixes into each of its workers under --enable-rl, before it loads the model."""

from functools import cached_property, partial
from typing import Any

import torch
from vllm.model_executor.layers.linear import LinearBase
from vllm.platforms import current_platform

from engine_worker.engines.vllm.compat.checks import refuse
from engine_worker.engines.vllm.compat.nccl import NcclTransport
from engine_worker.weights.receiver import WeightReceiver
from engine_worker.weights.transport import GlooTransport
from shared.weight_sync import RankCommand

if current_platform.is_cpu():
    # Or each weight would be packed for a kernel and thrown away, with nothing left to update.
    LinearBase._cpu_skip_gemm_dispatch = True


class WorkerExtension:
    def gpu_uuid(self: Any) -> str:
        if current_platform.is_cpu():
            return ""
        properties = torch.get_device_module(self.device).get_device_properties(self.device)
        return str(getattr(properties, "uuid", ""))

    def check_weights(self: Any) -> None:
        """A weight that was packed and thrown away would take its updates in silence."""
        layers = [layer for layer in self.get_model().modules() if isinstance(layer, LinearBase)]
        if not all(layer.weight.numel() for layer in layers):
            refuse("`LinearBase._cpu_skip_gemm_dispatch`")
        if current_platform.is_cpu() and not all(hasattr(layer, "cpu_linear") for layer in layers):
            refuse("`LinearBase.cpu_linear`")

    def sync_weights(self, command: RankCommand) -> str | None:
        return self._receiver.handle(command)

    @cached_property
    def _receiver(self: Any) -> WeightReceiver:
        model = self.get_model()

        @torch.no_grad()
        def load(name: str, tensor: torch.Tensor) -> None:
            model.load_weights([(name, tensor)])

        if not current_platform.is_cpu():
            return WeightReceiver(self.rank, partial(NcclTransport, self.device), load)
        for layer in model.modules():
            if hasattr(layer, "cpu_linear"):  # the head is packed all the same, but kept
                layer.cpu_linear = torch.nn.functional.linear
        return WeightReceiver(self.rank, GlooTransport, load)
