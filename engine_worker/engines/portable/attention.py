"""Attention over several sequences packed into one row, each with a cache of its own.

All other layers treat tokens one by one, so the model's own code runs them for the whole
batch at once, with no padding.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from shared.errors import StartError

IMPLEMENTATION = "headrace_packed"
CACHE_GROWTH_TOKENS = 64


class KvCache:
    """One sequence's keys and values, by attention layer."""

    def __init__(self) -> None:
        self.length = 0
        self._layers: dict[torch.nn.Module, tuple[Tensor, Tensor]] = {}

    def extend(self, layer: torch.nn.Module, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Store new states after the first `length`, and return the old and new together."""
        end = self.length + keys.shape[2]
        stored = self._layers.get(layer) or (keys[:, :, :0], values[:, :, :0])
        if stored[0].shape[2] < end:
            stored = self._layers[layer] = (_grown(stored[0], end), _grown(stored[1], end))
        stored[0][:, :, self.length : end] = keys
        stored[1][:, :, self.length : end] = values
        return stored[0][:, :, :end], stored[1][:, :, :end]

    @torch.inference_mode()
    def copy(self, length: int) -> "KvCache":
        """Of its first tokens."""
        copied = KvCache()
        for layer, (keys, values) in self._layers.items():
            copied.extend(layer, keys[:, :, :length], values[:, :, :length])
        copied.length = length
        return copied

    @property
    def capacity(self) -> int:
        """The tokens for which it has taken memory."""
        return next((keys.shape[2] for keys, _ in self._layers.values()), 0)

    @property
    def bytes_per_token(self) -> int:
        return sum(states[:, :, 0].nbytes for pair in self._layers.values() for states in pair)


class Chunk(NamedTuple):
    """The tokens that one sequence puts through the model in a step."""

    cache: KvCache
    token_ids: list[int]
    all_logits: bool = False  # not only those after the last token
    adapter: str | None = None


def _grown(states: Tensor, needed: int) -> Tensor:
    batch, heads, length, width = states.shape
    grown = states.new_empty(batch, heads, needed + CACHE_GROWTH_TOKENS, width)
    grown[:, :, :length] = states
    return grown


def _packed_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    chunks: list[Chunk],
    scaling: float | None = None,
    sliding_window: int | None = None,
    **features: Any,
) -> tuple[Tensor, None]:
    if features.get("softcap") is not None or features.get("s_aux") is not None:
        raise StartError("the portable engine lacks this model's attention caps or sinks")
    if not getattr(module, "is_causal", True):
        raise StartError("this model is an encoder, and does not generate text")
    sizes = [len(chunk.token_ids) for chunk in chunks]
    outputs = []
    for chunk, queries, new_keys, new_values in zip(
        chunks, query.split(sizes, 2), key.split(sizes, 2), value.split(sizes, 2), strict=True
    ):
        keys, values = chunk.cache.extend(module, new_keys, new_values)
        mask = _visible(queries, keys.shape[2], sliding_window)
        outputs.append(
            scaled_dot_product_attention(
                queries, keys, values, mask, scale=scaling, enable_gqa=True
            )
        )
    return torch.cat(outputs, 2).transpose(1, 2).contiguous(), None


def _visible(queries: Tensor, total: int, window: int | None) -> Tensor | None:
    """Which of `total` positions each query may see. The queries are the last positions."""
    count = queries.shape[2]
    if count == 1 and (window is None or total <= window):
        return None
    mask = queries.new_ones(count, total, dtype=torch.bool).tril(total - count)
    return mask if window is None else mask.triu(total - count - window + 1)


AttentionInterface.register(IMPLEMENTATION, _packed_attention)
