"""The request fields that several routes share."""

import functools
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct

from gateway.api.core.body import document
from gateway.api.core.structured import ResponseFormat, StructuredOutputs, grammar_of
from shared.errors import invalid
from shared.prompts import Prompt, TextPrompt, TokenPrompt
from shared.sampling import OPTIONS, Repetition

DEFAULT_MAX_TOKENS = 16  # OpenAI's and vLLM's, but for a chat

Int32 = Annotated[int, Meta(ge=-(2**31), lt=2**31)]
Int64 = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Count = Annotated[int, Meta(ge=0, lt=2**31)]
CountOrOff = Annotated[int, Meta(ge=-1, lt=2**31)]
CountOrAll = CountOrOff
Choices = Annotated[int, Meta(ge=1, le=128)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Phrase = Annotated[str, Meta(max_length=256)]
Phrases = Annotated[list[Phrase], Meta(max_length=32)]
LogitBias = dict[Int32, Annotated[float, Meta(ge=-100, le=100)]]
Metadata = Annotated[
    dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)]],
    Meta(max_length=16),
]
Prompts = str | Annotated[list[Int32 | str | list[Int32]], Meta(min_length=1)]


class QueuedRequest(Struct, kw_only=True):
    own_names: ClassVar[dict[str, str]] = {}  # of options that a dialect calls otherwise

    request_id: Phrase | None = None
    user: str | None = None  # it identifies the caller's own user, and changes no answer
    service_tier: (
        Literal["auto", "default", "flex", "scale", "priority", "fast", "ultrafast"] | None
    ) = None
    priority: Int64 = 0
    queue_timeout: Annotated[float, Meta(gt=0, le=86_400)] | None = None
    cache_salt: Phrase | None = None
    prompt_cache_key: str | int | None = None
    truncate_prompt_tokens: CountOrOff | None = None
    truncation_side: Literal["left", "right"] | None = None

    def name_of(self, option: str) -> str:
        """The field that an error must name."""
        return self.own_names.get(option, option)

    def options(self) -> dict[str, Any]:
        """What the client set, under the names of `Sampling`."""
        if self.truncate_prompt_tokens == 0:
            field = "truncate_prompt_tokens"
            raise invalid(field, f"`{field}` of 0 leaves no prompt.")
        names = _same_names(self.__struct_fields__)
        return {name: value for name in names if (value := getattr(self, name)) is not None}


class SamplingRequest(QueuedRequest, kw_only=True):
    n: Choices = 1
    max_completion_tokens: Count | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None

    # These have the names of `Sampling`'s fields.
    max_tokens: Count | None = None
    min_tokens: Count | None = None
    thinking_token_budget: CountOrOff | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    top_k: CountOrOff | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    seed: Int64 | None = None
    logit_bias: Annotated[LogitBias, Meta(max_length=1024)] | None = None
    allowed_token_ids: Annotated[list[Int32], Meta(min_length=1, max_length=1024)] | None = None
    bad_words: Phrases | None = None
    stop: Phrase | Phrases | None = None
    stop_token_ids: Annotated[list[Int32], Meta(max_length=64)] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    spaces_between_special_tokens: bool | None = None
    repetition_detection: Repetition | None = None
    vllm_xargs: dict[str, Any] | None = None

    def options(self) -> dict[str, Any]:
        options = super().options()
        if self.max_completion_tokens is not None:
            options["max_tokens"] = self.max_completion_tokens
        if self.stop is not None:
            stops = [self.stop] if isinstance(self.stop, str) else self.stop
            options["stop"] = [stop for stop in stops if stop]
        format_field = self.name_of("response_format")
        if grammar := grammar_of(self.response_format, self.structured_outputs, format_field):
            options["grammar"] = grammar
        if self.vllm_xargs is not None:
            options["vllm_xargs"] = (
                document("vllm_xargs", self.vllm_xargs) if self.vllm_xargs else None
            )
        if rule := self.repetition_detection:
            options["repetition_detection"] = _checked(rule)
        # vLLM's clients write -1 for "off".
        if self.top_k == -1:
            options["top_k"] = 0
        for name in ("seed", "thinking_token_budget"):
            if options.get(name) == -1:
                del options[name]
        if self.top_p == 0:  # only the likeliest token is left
            options |= {"top_p": 1, "top_k": 1}
        return options

    def offline_options(self) -> dict[str, Any]:
        """As vLLM's offline engine has them: an answer ends where the context does."""
        options = {"max_tokens": max(DEFAULT_MAX_TOKENS, self.min_tokens or 0), **self.options()}
        if options["max_tokens"] == 0:
            raise invalid("max_tokens", "`max_tokens` must be at least 1.")
        return options | {"stops_at_context": True}


def listed_prompts(
    field: str, given: Prompts, add_special_tokens: bool | None, limit: int
) -> list[Prompt]:
    """Text or token ids, or a list of either."""
    items = [given] if isinstance(given, str) else given
    ids = [item for item in items if isinstance(item, int)]
    if len(ids) == len(items):
        return [TokenPrompt(ids, add_special_tokens=add_special_tokens)]
    if ids:
        raise invalid(field, f"`{field}` mixes token ids with whole {field}s.")
    if len(items) > limit:
        raise invalid(field, f"`{field}` may list at most {limit} {field}s.")
    return [
        TokenPrompt(item, add_special_tokens=add_special_tokens)
        if isinstance(item, list)
        else TextPrompt(str(item), add_special_tokens is not False)
        for item in items
    ]


def _checked(rule: Repetition) -> Repetition | None:
    if rule.min_pattern_size > rule.max_pattern_size or (
        rule.max_pattern_size and rule.min_count < 2
    ):
        message = "needs a `min_count` of 2 or more, and sizes that are in order"
        raise invalid("repetition_detection", f"`repetition_detection` {message}.")
    return rule if rule.max_pattern_size else None


@functools.cache
def _same_names(fields: tuple[str, ...]) -> frozenset[str]:
    """Each dialect has its own meaning for the two that are left out."""
    return OPTIONS.intersection(fields) - {"echo", "logprobs"}
