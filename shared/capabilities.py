"""What an engine says about itself when it is ready."""

from typing import Any, Literal

from msgspec import Struct

from shared.errors import invalid


class Pooler(Struct, frozen=True):
    """The vector that a pooling model makes of a prompt."""

    size: int
    normalizes: bool = False  # an embedding, by default
    sizes: list[int] = []  # the only ones that an embedding may be cut to, if the model lists any
    labels: list[str] = []


class Tensors(Struct, frozen=True):
    shapes: dict[str, list[int]]
    tied: dict[str, str]  # from a second name of a tensor to its first
    size: int  # the numbers in the whole model


class Trainable(Struct, frozen=True):
    """What a trainer must know to replace the model's weights."""

    transport: Literal["nccl", "gloo"]
    devices: list[str]  # for each rank, its GPU's UUID or nothing
    tensors: Tensors


class Capabilities(Struct, frozen=True, kw_only=True):
    engine: str
    model: str
    revision: str = ""  # the hub's commit, for a model that came from there
    on_accelerator: bool = False  # if so, a second worker may not fit beside this one
    # Of "completion", "embed", "classify" and "score"; and "chat" if it has a template.
    tasks: frozenset[str] = frozenset({"completion", "chat"})
    # "images", "audio", and the fields of `Sampling` that the engine honours.
    options: frozenset[str]
    max_model_len: int
    max_num_seqs: int
    max_logprobs: int = 20
    vocab_size: int
    eos_token_ids: frozenset[int]
    # From the model's generation_config.json, under the names that `Sampling` uses.
    sampling_defaults: dict[str, int | float] = {}
    tokenizer_info: dict[str, Any] = {}
    pooler: Pooler | None = None
    trainable: Trainable | None = None
    is_speculative: bool = False
    max_loras: int = 0  # in one step
    prefix_cache_tokens: int = 0  # that the KV cache holds, if it keeps prefixes
    cache_config: dict[str, str] = {}  # vLLM's, for routers that size the KV cache from it

    def check_token_id(self, field: str, token: int) -> None:
        if not 0 <= token < self.vocab_size:
            raise invalid(
                field,
                f"`{field}` has the token id {token}, but this model's ids run from 0 to "
                f"{self.vocab_size - 1}.",
            )
