"""What vLLM mixes into each of its workers under --enable-rl, before it loads the model."""

import functools
from pathlib import Path
from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.platforms import current_platform

from engine_worker.weights.checkpoint import Checkpoint, Source

if current_platform.is_cpu():
    # Or each weight would be packed into a kernel, of which a compiled model keeps the first.
    LinearBase._cpu_skip_gemm_dispatch = True

_checkpoint = functools.cache(Checkpoint)


class WorkerExtension:
    def gpu_uuid(self: Any) -> str:
        if current_platform.is_cpu():
            return ""
        properties = torch.get_device_module(self.device).get_device_properties(self.device)
        return str(getattr(properties, "uuid", ""))

    @torch.no_grad()
    def load_copy(self: Any, source: Source, copy: Path | None) -> None:
        """vLLM's own reload repacks each layer as at the start, and keeps its place in memory."""
        on_cpu = list(self.get_model().modules()) if current_platform.is_cpu() else []
        for method in (getattr(layer, "quant_method", None) for layer in on_cpu):
            if isinstance(method, UnquantizedFusedMoEMethod):
                method.moe_kernel = None  # experts are packed only along with a new one
        with set_current_vllm_config(self.vllm_config):
            self.reload_weights(weights_iterator=_checkpoint(source).read(copy))
        for layer in on_cpu:
            if isinstance(layer, ParallelLMHead):  # vLLM 0.32 does not pack a tied one again
                layer.cpu_linear = torch.nn.functional.linear
