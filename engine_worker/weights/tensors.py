"""A model's tensors as transformers builds it, and so as its trainer sees them."""

import copy
from typing import Any

import torch
import transformers


def shapes_of(network: torch.nn.Module) -> dict[str, list[int]]:
    named = network.named_parameters(remove_duplicate=False)
    return {name: list(tensor.shape) for name, tensor in named}


def build_empty(config: Any) -> Any:
    """Unquantized, and with no memory."""
    with torch.device("meta"):
        return getattr(transformers, config.architectures[0])(copy.deepcopy(config))
