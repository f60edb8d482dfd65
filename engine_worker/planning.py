"""The part of `prepare` that all engines share: tokenize, check and settle the budget."""

from collections.abc import Callable

from engine_worker.text.codec import Codec
from shared.capabilities import Capabilities
from shared.errors import ErrorCode, RequestError, invalid
from shared.prompts import ChatPrompt, Prompt, TextPrompt, TokenPrompt
from shared.sampling import Sampling
from shared.wire import Plan


class Planner:
    def __init__(
        self, limits: Capabilities, codec: Codec, render: Callable[[ChatPrompt], str | list[int]]
    ) -> None:
        self._limits = limits
        self._codec = codec
        self._render = render

    def plan(self, prompt: Prompt, sampling: Sampling) -> Plan:
        field = "messages" if isinstance(prompt, ChatPrompt) else "prompt"
        ids = self._tokenize(field, prompt)
        if not ids:
            raise invalid(field, f"`{field}` has no tokens.")
        room = self._limits.max_model_len - len(ids)
        wanted = 1 if sampling.max_tokens is None else sampling.max_tokens
        if wanted > room:
            need = f"{len(ids) + wanted}: {len(ids)} in `{field}` and {wanted} for the answer"
            raise self._too_long(field, need)
        # An id past the embedding table would crash the engine, and a tokenizer can give one.
        for token in (min(ids), max(ids)):
            self._limits.check_token_id(field, token)
        if sampling.max_tokens is not None:
            return Plan(ids, sampling, sampling.max_tokens)
        default = int(self._limits.sampling_defaults.get("max_tokens", room))
        return Plan(ids, sampling, min(default, room))

    def _tokenize(self, field: str, prompt: Prompt) -> list[int]:
        if isinstance(prompt, TokenPrompt):
            return prompt.ids
        text = prompt.text if isinstance(prompt, TextPrompt) else self._render(prompt)
        if not isinstance(text, str):
            return text
        # Tokenizing megabytes that cannot fit would cost seconds and gigabytes.
        fewest = len(text) // self._codec.longest_token
        if fewest > self._limits.max_model_len:
            raise self._too_long(field, f"at least {fewest} for `{field}` alone")
        # A chat template writes its own special tokens.
        return self._codec.encode(text, add_special_tokens=isinstance(prompt, TextPrompt))

    def _too_long(self, field: str, need: str) -> RequestError:
        return RequestError(
            ErrorCode.CONTEXT_LENGTH_EXCEEDED,
            f"This model's maximum context length is {self._limits.max_model_len} tokens, but "
            f"the request needs {need}.",
            field,
        )
