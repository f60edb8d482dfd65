"""The part of vLLM's start that needs no model and no device, for a spare worker to do early."""

import contextlib
import importlib

from vllm.platforms import current_platform

# vLLM and torch import these only as a model loads. Any may be missing from another version.
_MODULES = (
    "vllm.v1.worker.cpu_worker" if current_platform.is_cpu() else "vllm.v1.worker.gpu_worker",
    "vllm.model_executor.layers.quantization.online.base",
    "vllm.model_executor.models.llama",
    *("torch._inductor.compile_fx", "torch.distributed.tensor.experimental"),
    *("torch.export._trace", "sympy.tensor.tensor"),
)


def work_ahead() -> None:
    for module in _MODULES:
        with contextlib.suppress(ImportError):
            importlib.import_module(module)
    from torch._inductor import codecache, cpu_vec_isa

    # Hashes of torch's and Triton's files, for the cache of compiled kernels.
    codecache.torch_key()
    with contextlib.suppress(ImportError):
        importlib.import_module("triton.runtime.cache").triton_key()
    if current_platform.is_cpu():
        cpu_vec_isa.pick_vec_isa()  # it starts a program for each instruction set
