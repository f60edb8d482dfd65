"""How one sequence is sampled, when it ends and what is reported about it."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from shared.adapters import AdapterFiles


class Grammar(Struct, frozen=True, omit_defaults=True):
    kind: Literal["json", "regex", "choice", "grammar", "structural_tag", "llguidance"]
    source: str  # JSON text, but for a regex or a grammar
    field: str  # where the request gave it, for error messages
    # Where a schema is not strict: names in its `$defs`, or "" for the whole of it.
    loose_parts: tuple[str, ...] = ()
    closes_objects: bool = False  # to properties that they do not list
    whitespace: str | None = None  # a pattern for what may stand between JSON's tokens


class Repetition(Struct, frozen=True):
    """Ends an answer in which a run of tokens, of a size in this range, comes so often in a row."""

    max_pattern_size: Annotated[int, Meta(ge=0, le=256)] = 0
    min_pattern_size: Annotated[int, Meta(ge=0, le=256)] = 0
    min_count: Annotated[int, Meta(ge=0, lt=2**31)] = 0


class Pooling(Struct, frozen=True, omit_defaults=True):
    """Asks for one vector for the whole prompt, in place of tokens."""

    task: Literal["embed", "classify"]
    dimensions: int | None = None
    use_activation: bool | None = None  # None: as the model's own settings say
    # Either chooses the text that the model has saved to go before its inputs.
    prompt_name: str | None = None
    input_type: Literal["query", "document"] | None = None


class Sampling(Struct, omit_defaults=True, frozen=True):
    """Every default is neutral, and every field's name is an option an engine may declare."""

    max_tokens: int | None = None  # None: as many as the model and its context allow
    stops_at_context: bool = False  # a budget that passes the context is cut, and not refused
    min_tokens: int = 0
    thinking_token_budget: int | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int | None = None
    logit_bias: dict[int, float] = {}
    allowed_token_ids: list[int] = []
    bad_words: list[str] = []
    grammar: Grammar | None = None
    adapter: str | None = None
    adapter_files: AdapterFiles | None = None  # of one that was loaded at run time
    cache_salt: str | None = None
    pooling: Pooling | None = None
    vllm_xargs: str | None = None  # a JSON object, for the operator's own logits processors

    stop: list[str] = []
    stop_token_ids: list[int] = []
    ignore_eos: bool = False
    repetition_detection: Repetition | None = None
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True

    truncate_prompt_tokens: int | None = None  # -1: to what the context leaves
    truncation_side: Literal["left", "right"] = "left"
    drops_old_turns: bool = False  # of a chat that would not fit the context
    echo: bool = False
    logprobs: int | None = None  # how many alternatives; 0 gives the sampled token's alone
    logprob_token_ids: list[int] = []  # the alternatives, in place of the likeliest
    prompt_logprobs: int | None = None

    @property
    def adapter_key(self) -> str | None:
        """By which an engine knows it."""
        return self.adapter_files.digest if self.adapter_files else self.adapter


OPTIONS = frozenset(Sampling.__struct_fields__)
NEUTRAL = Sampling()
