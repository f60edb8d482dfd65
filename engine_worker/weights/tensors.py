"""The tensors that a trainer may send, by the names that it knows them by."""

import copy
import math
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from transformers.utils.hub import cached_file

from shared.capabilities import Tensors


def tensors_of(network: torch.nn.Module) -> Tensors:
    first_names = {tensor: name for name, tensor in network.named_parameters()}
    named = dict(network.named_parameters(remove_duplicate=False))
    return Tensors(
        shapes={name: list(tensor.shape) for name, tensor in named.items()},
        tied={name: first_names[t] for name, t in named.items() if first_names[t] != name},
        size=sum(tensor.numel() for tensor in first_names),
    )


def built_shapes(config: Any) -> dict[str, list[int]]:
    """As transformers builds the model, and so as an adapter's trainer saw it, unquantized."""
    with torch.device("meta"):
        network = getattr(transformers, config.architectures[0])(copy.deepcopy(config))
    return tensors_of(network).shapes


def tensors_of_saved(model: str, revision: str | None, trust_remote_code: bool) -> Tensors:
    """For an engine whose own tensors are fused and split, and which loads a checkpoint's names.

    Some versions of transformers keep those names in a model, and others change them.
    """
    config = transformers.AutoConfig.from_pretrained(
        model, revision=revision, trust_remote_code=trust_remote_code
    )
    folder = Path(cached_file(model, "config.json", revision=revision) or "").parent
    files: list[Any] = [safe_open(path, "pt") for path in folder.glob("*.safetensors")]
    saved = {name: file.get_slice(name) for file in files for name in file.keys()}  # noqa: SIM118
    shapes = {name: tensor.get_shape() for name, tensor in saved.items()}
    network_class = getattr(transformers, (config.architectures or [""])[0], None)
    if network_class is None:
        return Tensors(shapes, {}, sum(map(math.prod, shapes.values())))
    with torch.device("meta"):
        built = tensors_of(network_class(config))
    # Like transformers, vLLM unties two tensors that a checkpoint has different values for.
    tied = {
        second: first
        for second, first in built.tied.items()
        if not {first, second} <= saved.keys() or saved[first][:].equal(saved[second][:])
    }
    return Tensors(shapes | built.shapes, tied, built.size)
