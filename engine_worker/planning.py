"""The part of `prepare` that all engines share: tokenize, truncate, check and set the budget."""

from collections.abc import Callable

from engine_worker.text.codec import Codec
from shared.capabilities import Capabilities
from shared.errors import ErrorCode, RequestError, invalid
from shared.prompts import ChatPrompt, Prompt, TextPrompt, TokenPrompt
from shared.sampling import Sampling
from shared.settings import PromptPolicy
from shared.wire import Parsing, Plan

# Text that cannot fit the context is tokenized only to be cut or counted, and only up to this
# length, because a megabyte costs about a second.
MAX_OVERLONG_CHARS = 4_000_000


class Planner:
    def __init__(
        self,
        limits: Capabilities,
        codec: Codec,
        policy: PromptPolicy,
        render: Callable[[ChatPrompt], str | list[int]],
    ) -> None:
        self._limits = limits
        self._codec = codec
        self._policy = policy
        self._render = render

    def tokenize(self, prompt: Prompt, must_fit: bool = False) -> list[int]:
        if isinstance(prompt, TokenPrompt):
            return prompt.ids
        text = prompt.text if isinstance(prompt, TextPrompt) else self._render(prompt)
        if not isinstance(text, str):
            return text
        fewest = len(text) // self._codec.longest_token
        if fewest > self._limits.max_model_len and (must_fit or len(text) > MAX_OVERLONG_CHARS):
            field = _field(prompt)
            raise self._too_long(field, f"at least {fewest} for `{field}` alone")
        return self._codec.encode(text, prompt.add_special_tokens)

    def plan(self, prompt: Prompt, sampling: Sampling, whole_ids: list[int] | None = None) -> Plan:
        """An engine that tokenized the prompt itself, as for images, passes `whole_ids`."""
        field = _field(prompt)
        if whole_ids is None:
            may_cut = sampling.truncate_prompt_tokens or self._policy.middle_truncation
            whole_ids = self.tokenize(prompt, must_fit=not may_cut)
        ids = self._truncate(whole_ids, sampling)
        self._check(field, ids)
        echo = ""
        if sampling.echo:
            is_as_typed = isinstance(prompt, TextPrompt) and len(ids) == len(whole_ids)
            echo = getattr(prompt, "text", "") if is_as_typed else self._codec.spell(ids)
        parsing = None
        if isinstance(prompt, ChatPrompt):
            parsing = Parsing(prompt.tools, prompt.template_kwargs)
        return Plan(ids, sampling, self._budget(field, len(ids), sampling), parsing, echo)

    def _truncate(self, ids: list[int], sampling: Sampling) -> list[int]:
        if (keep := sampling.truncate_prompt_tokens) == -1:
            keep = max(1, self._limits.max_model_len - (sampling.max_tokens or 1))
        if keep:
            ids = ids[-keep:] if sampling.truncation_side == "left" else ids[:keep]
        if (keep := self._policy.middle_truncation) and len(ids) > keep:
            ids = ids[: keep // 2] + ids[keep // 2 - keep :]
        return ids

    def _check(self, field: str, ids: list[int]) -> None:
        if not ids:
            raise invalid(field, f"`{field}` has no tokens.")
        if (limit := self._policy.max_tokens) and len(ids) > limit:
            raise RequestError(
                ErrorCode.PROMPT_TOO_LONG,
                f"This server's maximum prompt length is {limit} tokens, but `{field}` has "
                f"{len(ids)}.",
                field,
            )
        # An id past the embedding table would crash the engine, and a tokenizer can give one.
        for token in (min(ids), max(ids)):
            self._limits.check_token_id(field, token)

    def _budget(self, field: str, length: int, sampling: Sampling) -> int:
        room = self._limits.max_model_len - length
        wanted = max(1, sampling.min_tokens, sampling.max_tokens or 0)
        if wanted > room:
            need = f"{length + wanted}: {length} in `{field}` and {wanted} for the answer"
            raise self._too_long(field, need)
        if sampling.max_tokens is not None:
            return sampling.max_tokens
        return max(wanted, min(room, int(self._limits.sampling_defaults.get("max_tokens", room))))

    def _too_long(self, field: str, need: str) -> RequestError:
        return RequestError(
            ErrorCode.CONTEXT_LENGTH_EXCEEDED,
            f"This model's maximum context length is {self._limits.max_model_len} tokens, but "
            f"the request needs {need}.",
            field,
        )


def _field(prompt: Prompt) -> str:
    return "messages" if isinstance(prompt, ChatPrompt) else "prompt"
