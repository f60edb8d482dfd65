"""Loads a transformers model and runs it on packed chunks."""

import argparse
import copy
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from transformers import AutoModelForCausalLM
from transformers.utils import logging

from engine_worker.engines.portable.attention import IMPLEMENTATION, Chunk, KvCache
from engine_worker.engines.portable.footprint import require_memory
from engine_worker.engines.portable.options import dtype_of, source_of
from shared.errors import StartError

if TYPE_CHECKING:
    from engine_worker.engines.portable.adapters import PeftAdapters

_KNOWN_LAYERS = {"full_attention", "sliding_attention"}


class PackedModel:
    def __init__(self, name: str, options: argparse.Namespace) -> None:
        require_memory(name, options)
        self._network: Any = AutoModelForCausalLM.from_pretrained(
            name, dtype=dtype_of(options), **source_of(options)
        )
        self.config = self._network.config.get_text_config()
        self.generation_config: dict[str, Any] = self._network.generation_config.to_diff_dict()
        self._network.to(options.device)
        self._tensors = self._network.state_dict()  # peft changes their names
        self.adapters = _adapters_of(self._network, options) if options.enable_lora else None
        if not self._use_packed_attention():
            raise StartError(
                f"the portable engine cannot run {name!r} ({self.config.model_type}): it takes "
                "decoders whose only state is the attention cache"
            )
        probe = KvCache()
        self.vocab_size: int = self.forward([Chunk(probe, [0])])[0].shape[-1]
        self.kv_bytes_per_token = probe.bytes_per_token

    @property
    def dtype(self) -> str:
        return str(self._network.dtype)

    @torch.no_grad()
    def load_weights(self, tensors: dict[str, torch.Tensor]) -> None:
        """Only transformers knows how a checkpoint's tensors make those of its model."""
        logging.disable_progress_bar()  # or the log would get one for each update
        config = copy.deepcopy(self._network.config)
        loaded = type(self._network).from_pretrained(
            None, config=config, state_dict=tensors, dtype=self._network.dtype
        )
        for name, tensor in loaded.state_dict().items():
            self._tensors[name].copy_(tensor)

    def forward(self, chunks: list[Chunk]) -> Sequence[torch.Tensor]:
        """For each chunk, its rows of logits, in float32 on the CPU. Each adapter takes a pass."""
        if self.adapters is None:
            return self._run(chunks)
        logits: dict[int, torch.Tensor] = {}
        for adapter in {chunk.adapter for chunk in chunks}:
            own = {place: chunk for place, chunk in enumerate(chunks) if chunk.adapter == adapter}
            self.adapters.activate(adapter)
            logits.update(zip(own, self._run(list(own.values())), strict=True))
        return [logits[place] for place in range(len(chunks))]

    @torch.inference_mode()
    def _run(self, chunks: list[Chunk]) -> tuple[torch.Tensor, ...]:
        tokens: list[int] = []
        positions: list[int] = []
        kept: list[range] = []
        for cache, token_ids, all_logits, _ in chunks:
            end = len(tokens) + len(token_ids)
            kept.append(range(len(tokens) if all_logits else end - 1, end))
            tokens += token_ids
            positions += range(cache.length, cache.length + len(token_ids))
        device = self._network.device
        logits: torch.Tensor = self._network(
            input_ids=torch.tensor([tokens], device=device),
            position_ids=torch.tensor([positions], device=device),
            logits_to_keep=torch.tensor(list(itertools.chain(*kept)), device=device),
            use_cache=False,
            chunks=chunks,
        ).logits
        for chunk in chunks:
            chunk.cache.length += len(chunk.token_ids)
        return torch.split(logits[0].to("cpu", torch.float32), list(map(len, kept)))

    def _use_packed_attention(self) -> bool:
        layers = set(getattr(self.config, "layer_types", None) or ())
        if not self._network.is_backend_compatible() or not layers <= _KNOWN_LAYERS:
            return False
        self._network.set_attn_implementation(IMPLEMENTATION)
        # A recurrent or convolving layer would let one sequence leak into the next, silently.
        after_one, after_another = (
            self.forward([Chunk(KvCache(), [neighbour] * 2), Chunk(KvCache(), [3])])[1]
            for neighbour in (1, 2)
        )
        rounding = 16 * torch.finfo(self._network.dtype).eps * after_one.abs().max()
        return bool((after_one - after_another).abs().max() <= rounding)


def _adapters_of(network: torch.nn.Module, options: argparse.Namespace) -> "PeftAdapters":
    from engine_worker.engines.portable.adapters import PeftAdapters  # peft is slow to import

    return PeftAdapters(network, options.max_lora_rank)
