"""How one sequence is sampled and when it ends."""

from msgspec import Struct


class Sampling(Struct, omit_defaults=True, frozen=True):
    """Every default is neutral, and every field's name is an option an engine may declare."""

    max_tokens: int | None = None  # None: as many as the model and its context allow
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int | None = None
    logit_bias: dict[int, float] = {}
    stop: list[str] = []
    stop_token_ids: list[int] = []
    ignore_eos: bool = False


OPTIONS = frozenset(Sampling.__struct_fields__)
