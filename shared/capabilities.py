"""What an engine says about itself when it is ready."""

from msgspec import Struct

from shared.errors import invalid


class Capabilities(Struct, frozen=True, kw_only=True):
    engine: str
    model: str
    tasks: frozenset[str] = frozenset({"completion", "chat"})
    options: frozenset[str]  # the fields of `Sampling` that the engine honours
    max_model_len: int
    max_num_seqs: int
    vocab_size: int
    # From the model's generation_config.json, under the names that `Sampling` uses.
    sampling_defaults: dict[str, int | float] = {}

    def check_token_id(self, field: str, token: int) -> None:
        if not 0 <= token < self.vocab_size:
            raise invalid(
                field,
                f"`{field}` has the token id {token}, but this model's ids run from 0 to "
                f"{self.vocab_size - 1}.",
            )
