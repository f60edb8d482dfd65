"""What an engine says about itself when it is ready."""

from collections.abc import Iterable
from typing import Any, Literal

from msgspec import Struct

from shared.errors import invalid
from shared.weight_sync import TensorSpec

FLOATS = ["float32", "bfloat16", "float16", "float64"]


class Pooler(Struct, frozen=True):
    """The vector that a pooling model makes of a prompt."""

    size: int
    normalizes: bool = False  # an embedding, by default
    sizes: list[int] = []  # the only ones that an embedding may be cut to, if the model lists any
    labels: list[str] = []


class Tensors(Struct, frozen=True):
    """Those that a trainer may send, by its checkpoint's names and by those of its class."""

    shapes: dict[str, list[int]]
    parts: dict[
        str, list[str]
    ]  # the checkpoint's names for a tensor that is tied, renamed or fused
    dtypes: dict[str, str]  # of those that are no plain floats, and so cannot be cast
    required: list[str]  # for a whole model
    takes_parts: bool  # the checkpoint can fill in what an update lacks

    def fault_in(self, tensor: TensorSpec) -> tuple[str, str] | None:
        """The field that is wrong, and why."""
        if (shape := self.shapes.get(name := tensor.name)) is None:
            return "name", f"The model has no tensor with the `name` {name[:200]!r}."
        if tensor.shape != shape:
            return "shape", f"The `shape` of {name} is {tensor.shape[:8]}, and the model's {shape}."
        if tensor.dtype not in (dtypes := [self.dtypes[name]] if name in self.dtypes else FLOATS):
            return "dtype", f"The `dtype` of {name} must be {' or '.join(dtypes)}."
        return None

    def missing_from(self, names: Iterable[str]) -> set[str]:
        return set(self.required).difference(*(self.parts.get(name, [name]) for name in names))


class Trainable(Struct, frozen=True):
    """What a trainer must know to replace the model's weights."""

    transport: Literal["nccl", "gloo"]
    devices: list[str]  # for each rank, its GPU's UUID or nothing
    tensors: Tensors
    dtype: str
    logprobs_mode: str
    max_lora_rank: int = 0
    quantization: str | None = None
    needs_trial: bool = False  # whether a load is right depends on the kernels that are in use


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
