"""The checkpoint that a model was started from, and how an update's tensors take its place.

An engine loads every update as a whole model, under the checkpoint's names. That is what its own
loader is made for: it may fuse, split or repack tensors, and so cannot replace only one.
"""

import functools
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from safetensors import safe_open
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import revert_weight_conversion
from transformers.utils.hub import cached_file

from engine_worker.weights.copies import (
    Index,
    checkpoint_files,
    index_of,
    read_index,
    require_numbers,
)
from engine_worker.weights.tensors import build_empty
from shared.capabilities import FLOATS, Tensors
from shared.weight_sync import TensorSpec

# Two models can differ in these and in no tensor's shape.
_SETTINGS = (
    *("model_type", "hidden_act", "rms_norm_eps", "rope_parameters", "num_attention_heads"),
    *("num_experts_per_tok", "sliding_window", "tie_word_embeddings"),
)


class Source(NamedTuple):
    model: str
    revision: str | None
    trust_remote_code: bool


class Checkpoint:
    def __init__(self, source: Source) -> None:
        self._config = config = transformers.AutoConfig.from_pretrained(
            source.model, revision=source.revision, trust_remote_code=source.trust_remote_code
        )
        folder = Path(cached_file(source.model, "config.json", revision=source.revision) or "")
        self._index = index_of([f for f in checkpoint_files(folder.parent) if f.exists()])
        saved = {spec.name: spec for spec in _specs(self._index)}
        self._shapes = {name: spec.shape for name, spec in saved.items()}
        self._tied: dict[str, str] = {}  # from a second name of a tensor to its first
        is_known = hasattr(transformers, (config.architectures or [""])[0])
        self._network: Any = build_empty(config) if is_known else None
        dtypes = {name: spec.dtype for name, spec in saved.items() if spec.dtype not in FLOATS}
        if self._network is None or getattr(config, "quantization_config", None):
            self.tensors = Tensors(self._shapes, {}, dtypes, list(saved), takes_parts=True)
        else:
            self.tensors = self._with_built_tensors(self._network, dtypes)

    def check(self, update: Index, folder: Path) -> None:
        """That it is a whole model of the same kind. Raises `ValueError`."""
        for spec in _specs(update):
            if fault := self.tensors.fault_in(spec):
                raise ValueError(f"it does not fit. {fault[1].replace('`', '')}")
        if missing := self.tensors.missing_from(update):
            raise ValueError(f"it lacks {len(missing)} tensors, such as {min(missing)}")
        for name, tensor in _tensors(update):
            require_numbers(name, tensor)
        if self._network is not None and (folder / "config.json").exists():
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
            for name in _SETTINGS:
                ours, theirs = (
                    getattr(c.get_text_config(), name, None) for c in (self._config, config)
                )
                if ours != theirs:
                    raise ValueError(f"its {name} is {theirs}, and the model's is {ours}")

    def read(self, copy: Path | None) -> Iterator[tuple[str, torch.Tensor]]:
        """The whole model: the copy's tensors, and the checkpoint's for those that it lacks."""
        seen = set[str]()
        for given, whole in _tensors(dict(reversed(read_index(copy).items())) if copy else {}):
            for name, tensor in self._as_saved(self._tied.get(given, given), whole).items():
                if name not in seen:
                    seen.add(name)
                    yield name, tensor
        if self.tensors.takes_parts:
            seen.update(self._tied)
            yield from _tensors({n: file for n, file in self._index.items() if n not in seen})

    def _with_built_tensors(self, network: Any, dtypes: dict[str, str]) -> Tensors:
        built = network.state_dict(keep_vars=True)
        parts = {name: list(self._as_saved(name, tensor)) for name, tensor in built.items()}
        firsts = {tensor: name for name, tensor in network.named_parameters()}
        for name, tensor in built.items():
            if (first := firsts.get(tensor, name)) != name and self._are_tied(
                parts[first], parts[name]
            ):
                self._tied |= dict.fromkeys([name, *parts[name]], first)
        parts |= {name: parts[first] for name, first in self._tied.items()}
        required = {
            part for name, tensor in built.items() if tensor in firsts for part in parts[name]
        }
        shapes = self._shapes | {name: list(tensor.shape) for name, tensor in built.items()}
        counters = {n: _dtype_name(t) for n, t in built.items() if not t.is_floating_point()}
        return Tensors(
            shapes,
            {name: own for name, own in parts.items() if own != [name]},
            counters | dtypes,
            sorted(required),
            takes_parts=required <= self._index.keys(),
        )

    def _as_saved(self, name: str, tensor: torch.Tensor) -> dict[str, torch.Tensor]:
        if name in self._index or self._network is None:
            return {name: tensor}
        if (bare := name.removeprefix(f"{self._network.base_model_prefix}.")) in self._index:
            return {bare: tensor}
        for conversions in self._conversions:
            self._network._weight_conversions = conversions
            converted: dict[str, torch.Tensor]
            converted = revert_weight_conversion(self._network, {name: tensor})
            if converted.keys() <= self._index.keys():
                break
        return converted

    @functools.cached_property
    def _conversions(self) -> list[Any]:
        """Some checkpoints have a prefix that the class has since lost. The default is without."""
        return [get_model_conversion_mapping(self._network, add_legacy=False), None]

    def _are_tied(self, first: list[str], second: list[str]) -> bool:
        """Both engines untie two tensors that a checkpoint has different values for."""
        saved = {name: self._index[name] for name in first + second if name in self._index}
        return len(saved) < 2 or torch.equal(*(tensor for _, tensor in _tensors(saved)))


def _tensors(index: Index) -> Iterator[tuple[str, torch.Tensor]]:
    """They are mapped, so a tensor is read only where it is used."""
    for file, names in itertools.groupby(index, index.__getitem__):
        with safe_open(file, "pt") as opened:
            for name in names:
                yield name, opened.get_tensor(name)


def _specs(index: Index) -> list[TensorSpec]:
    return [TensorSpec(name, _dtype_name(t), list(t.shape)) for name, t in _tensors(index)]


def _dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")
