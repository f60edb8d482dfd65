"""`prepare` for a pooling model. Its input may fill the context, and keeps its frame when cut."""

import json
from itertools import takewhile
from typing import Any

from msgspec.structs import replace

from engine_worker.planning import Planner, field_of
from engine_worker.text.framing import Framed
from shared.errors import unsupported
from shared.prompts import ChatPrompt, Message, Passages, Prompt, TextPrompt
from shared.sampling import Sampling
from shared.wire import Plan

# These are for sentence-transformers or the tokenizer, and not for the template.
_NOT_VARIABLES = {"add_generation_prompt", "restore_suffix", "truncation", "max_length", "padding"}


class PoolingPlanner(Planner):
    def __init__(self, *planner: Any, template_options: dict[str, Any] | None) -> None:
        super().__init__(*planner)
        self._template_options = template_options

    def tokenize(self, prompt: Prompt, must_fit: bool = False) -> list[int]:
        return self._frame(self._templated(prompt), must_fit, field_of(prompt)).ids

    def plan(self, prompt: Prompt, sampling: Sampling, whole_ids: list[int] | None = None) -> Plan:
        field, keep = field_of(prompt, sampling), sampling.truncate_prompt_tokens
        prompt = self._templated(prompt)
        if whole_ids is None:
            framed = self._frame(prompt, not (keep or self._policy.middle_truncation), field)
        else:
            framed = Framed.of_ids(whole_ids, self._codec.special_ids)
        if keep:
            if isinstance(prompt, ChatPrompt) and whole_ids is None:
                framed = framed.with_ending(self._ending_length(prompt, framed.ids))
            keep = self._limits.max_model_len if keep == -1 else keep
            framed = framed.truncated(keep, sampling.truncation_side)
        ids, types = self._without_middle(framed.ids), self._without_middle(framed.types)
        self._check(field, ids)
        if len(ids) > self._limits.max_model_len:
            need = f"{len(ids)} for `{field}`. To cut it, set `truncate_prompt_tokens` to -1"
            raise self._too_long(field, need)
        return Plan(ids, sampling, 0, pair_start=types.index(1) if 1 in types else None)

    def _templated(self, prompt: Prompt) -> Prompt:
        options = self._template_options
        if options is None or not isinstance(prompt, TextPrompt | Passages):
            return prompt
        if isinstance(prompt, Passages) and any(prompt.limits):
            field = "max_tokens_per_doc" if prompt.limits[-1] else "max_tokens_per_query"
            raise unsupported(field, f"`{field}` cannot be used with a model that has a template.")
        texts = prompt.texts if isinstance(prompt, Passages) else [prompt.text]
        roles = ("query", "document") if len(texts) == 2 else ("user",)
        return ChatPrompt(
            [Message(role, [text]) for role, text in zip(roles, texts, strict=True)],
            template_kwargs=json.dumps({n: options[n] for n in options.keys() - _NOT_VARIABLES}),
            add_generation_prompt=options.get("add_generation_prompt", False),
        )

    def _frame(self, prompt: Prompt, must_fit: bool, field: str) -> Framed:
        if isinstance(prompt, Passages):
            self._check_length(
                field, sum(map(len, prompt.texts)), must_fit and not any(prompt.limits)
            )
            return self._codec.frame(prompt.texts, True).limited(prompt.limits)
        text = self._text_or_ids(prompt)
        if not isinstance(text, str):
            return Framed.of_ids(text, self._codec.special_ids)
        self._check_length(field, len(text), must_fit)
        return self._codec.frame([text], getattr(prompt, "add_special_tokens", False))

    def _ending_length(self, chat: ChatPrompt, ids: list[int]) -> int:
        """Of what the template writes after the last message. A decoder is read at its end."""
        blank = replace(chat, messages=[*chat.messages[:-1], Message(chat.messages[-1].role, [""])])
        pairs = zip(ids[::-1], self.tokenize(blank)[::-1], strict=False)
        return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
