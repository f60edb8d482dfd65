"""LoRA adapters inside a transformers model, through peft. One is active at a time."""

import itertools
import warnings
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftConfig, functional
from peft.tuners.tuners_utils import BaseTunerLayer

from engine_worker.weights.lora import read_tensors, require_fit
from engine_worker.weights.tensors import shapes_of

# With these, peft changes the model for every other request too, imports a module that the
# adapter names, or needs whole prompts.
_UNSUPPORTED = (
    *("modules_to_save", "trainable_token_indices", "layer_replication", "target_parameters"),
    *("megatron_config", "loftq_config", "alora_invocation_tokens", "arrow_config"),
)
_LEAVE_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")


class PeftAdapters:
    def __init__(self, network: torch.nn.Module, max_rank: int | None) -> None:
        self._network: Any = network
        self._max_rank = max_rank
        self._base = dict(network.named_parameters(remove_duplicate=False))
        self._shapes = shapes_of(network)
        # By key. peft wants no dot in a name, and finds a name by searching others for it.
        self._names: dict[str, str] = {}
        self._new_names = (f"adapter{number:09}" for number in itertools.count())
        self._layers: list[BaseTunerLayer] = []
        self._active: list[str] | None = []

    def load(self, key: str, folder: Path) -> None:
        config, tensors = self._read_config(folder), read_tensors(folder)
        require_fit(tensors, self._shapes)
        own = {name: tensor for name, tensor in tensors.items() if "lora_" in name}
        for name in tensors.keys() - own.keys():  # peft saves embeddings that an adapter wraps
            base = self._base.get(name.removeprefix("base_model.model.").replace(".base_layer", ""))
            if base is None or not torch.equal(base, tensors[name].to(base)):
                raise ValueError(f"it replaces the model's own {name}: merge it instead")
        name = self._names[key] = next(self._new_names)
        try:
            with warnings.catch_warnings(action="ignore"):  # that the model has other adapters
                functional.inject_adapter_in_model(config, self._network, name)
            functional.cast_adapter_dtype(self._network, name)
            own = {n.removeprefix("base_model.model."): tensor for n, tensor in own.items()}
            outcome: Any = functional.set_peft_model_state_dict(self._network, own, name)
            if odd := [*outcome.unexpected_keys, *(n for n in outcome.missing_keys if name in n)]:
                raise ValueError(f"it and the model do not both have {odd[0]}")
        except Exception:
            self.drop(key)
            raise
        finally:
            self._network.eval()  # new layers would apply their dropout
            self._layers = [m for m in self._network.modules() if isinstance(m, BaseTunerLayer)]
            self._active = None

    def drop(self, key: str) -> None:
        name = self._names.pop(key)
        with warnings.catch_warnings(action="ignore"):  # that it was the active one
            functional.delete_adapter(self._network, name, "lora_")
        getattr(self._network, "peft_config", {}).pop(name, None)
        self._active = None

    def activate(self, key: str | None) -> None:
        if (names := [self._names[key]] if key else []) != self._active:
            for layer in self._layers:
                layer.set_adapter(names, inference_mode=True)
            self._active = names

    def _read_config(self, folder: Path) -> LoraConfig:
        config = PeftConfig.from_pretrained(str(folder))
        if type(config) is not LoraConfig:
            raise ValueError(f"it is a {type(config).__name__}, and only LoRA is served unmerged")
        refused = [name for name in _UNSUPPORTED if getattr(config, name, None)]
        refused += ["bias"] * (config.bias != "none")
        refused += ["init_lora_weights"] * (config.init_lora_weights not in _LEAVE_THE_BASE)
        if refused:
            raise ValueError(f"its `{refused[0]}` is not supported here: merge it instead")
        if (rank := max([config.r, *(config.rank_pattern or {}).values()])) > (
            self._max_rank or rank
        ):
            raise ValueError(f"its rank is {rank}, and --max-lora-rank is {self._max_rank}")
        config.init_lora_weights = config.inference_mode = True
        return config
