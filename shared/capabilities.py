"""What an engine says about itself when it is ready."""

from typing import Any

from msgspec import Struct

from shared.errors import invalid


class Capabilities(Struct, frozen=True, kw_only=True):
    engine: str
    model: str
    revision: str = ""  # the hub's commit, for a model that came from there
    on_accelerator: bool = False  # if so, a second worker may not fit beside this one
    tasks: frozenset[str] = frozenset({"completion", "chat"})
    options: frozenset[str]  # "images", and the fields of `Sampling` that the engine honours
    max_model_len: int
    max_num_seqs: int
    max_logprobs: int = 20
    vocab_size: int
    eos_token_ids: frozenset[int]
    # From the model's generation_config.json, under the names that `Sampling` uses.
    sampling_defaults: dict[str, int | float] = {}
    tokenizer_info: dict[str, Any] = {}

    def check_token_id(self, field: str, token: int) -> None:
        if not 0 <= token < self.vocab_size:
            raise invalid(
                field,
                f"`{field}` has the token id {token}, but this model's ids run from 0 to "
                f"{self.vocab_size - 1}.",
            )
