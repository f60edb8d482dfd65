"""Reads a LoRA adapter, and checks that it was made for this model."""

import re
from pathlib import Path

import torch
from safetensors.torch import load_file

from shared.adapters import WEIGHTS

_LOW_RANK = re.compile(r"base_model\.model\.(?P<module>.+)\.lora_(?P<side>[AB])\.weight")
_LAYER = re.compile(r"\.\d+\.")


def read_tensors(folder: Path) -> dict[str, torch.Tensor]:
    safe, pickled = (folder / name for name in WEIGHTS)
    return load_file(safe) if safe.exists() else torch.load(pickled, "cpu", weights_only=True)


def require_fit(tensors: dict[str, torch.Tensor], model_shapes: dict[str, list[int]]) -> None:
    """vLLM would pad a tensor that is too small, and pass over a layer that the model lacks."""
    if not any("lora_" in name for name in tensors):
        raise ValueError("it has no LoRA weights")
    for name, tensor in tensors.items():
        if not (found := _LOW_RANK.fullmatch(name)):
            continue
        weight = f"{found['module']}.weight"
        if shape := model_shapes.get(weight):
            # Some models store a weight transposed.
            if (size := tensor.shape[-1 if found["side"] == "A" else 0]) not in shape:
                raise ValueError(f"it is for another model, where {weight} has a side of {size}")
        elif _LAYER.sub(".0.", weight, count=1) in model_shapes:
            raise ValueError(f"it is for another model, which has {weight}")
