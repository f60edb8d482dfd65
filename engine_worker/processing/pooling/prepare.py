"""`prepare` for a pooling model. Its input may fill the context, and keeps its frame when cut."""

import json
from itertools import takewhile
from typing import Any

from msgspec.structs import replace

from engine_worker.processing.pooling.settings import SavedSettings
from engine_worker.processing.prepare import Preparer, field_of
from engine_worker.processing.text.framing import Framed
from shared.errors import invalid, unsupported
from shared.prompts import ChatPrompt, Message, Passages, Prompt, TextPrompt, TokenPrompt
from shared.sampling import Sampling
from shared.wire import PreparedRequest

# These are for sentence-transformers or the tokenizer, and not for the template.
_NOT_VARIABLES = {"add_generation_prompt", "restore_suffix", "truncation", "max_length", "padding"}
# For each side of a search, the names that models give its prompt.
_PROMPT_NAMES: dict[str | None, tuple[str, ...]] = {
    "query": ("query",),
    "document": ("document", "passage", "corpus"),
}


class PoolingPreparer(Preparer):
    def __init__(
        self, *preparer: Any, saved: SavedSettings, can_leave_prompt_out: bool = False
    ) -> None:
        super().__init__(*preparer)
        self._saved = saved
        self._can_leave_prompt_out = can_leave_prompt_out
        if saved.folds_case:
            self._tokenizer.fold_case()

    def tokenize(self, prompt: Prompt, must_fit: bool = False) -> list[int]:
        prefixed = self._prefixed(prompt, self._saved.default_prompt)
        return self._frame(prefixed, must_fit, field_of(prompt)).ids

    def prepare(
        self, prompt: Prompt, sampling: Sampling, whole_ids: list[int] | None = None
    ) -> PreparedRequest:
        field, keep = field_of(prompt, sampling), sampling.truncate_prompt_tokens
        prefix = self._prefix(prompt, sampling)
        prompt = self._prefixed(self._with_frame(prompt), prefix)
        if whole_ids is None:
            framed = self._frame(prompt, not (keep or self._policy.middle_truncation), field)
        else:
            framed = Framed.of_ids(whole_ids, self._tokenizer.special_ids)
        if keep:
            if isinstance(prompt, ChatPrompt) and whole_ids is None:
                framed = framed.with_ending(self._ending_length(prompt, framed.ids))
            keep = self._limits.max_model_len if keep == -1 else keep
            framed = framed.truncated(keep, sampling.truncation_side)
        ids, types = self._without_middle(framed.ids), self._without_middle(framed.types)
        self._check(field, ids)
        if len(ids) > self._limits.max_model_len:
            need = f"{len(ids)} for `{field}`. To cut it, set `truncate_prompt_tokens` to -1"
            raise self._too_long(field, len(ids), need)
        pair_start = types.index(1) if 1 in types else None
        unpooled = self._unpooled_tokens(prompt, prefix)
        return PreparedRequest(ids, sampling, 0, pair_start=pair_start, unpooled_tokens=unpooled)

    def _prefix(self, prompt: Prompt, sampling: Sampling) -> str:
        """What sentence-transformers calls a prompt. Ids and chats are whole as they are."""
        prompts, pooling = self._saved.prompts, sampling.pooling
        assert pooling
        if (name := pooling.prompt_name) is not None:
            if name not in prompts:
                known = ", ".join(map(repr, prompts)) or "none"
                message = f"This model has no `prompt_name` {name!r}. It has {known}."
                raise invalid("prompt_name", message)
            if not isinstance(prompt, TextPrompt | Passages):
                raise invalid("prompt_name", "`prompt_name` goes with text, not ids or a chat.")
            return prompts[name]
        if not isinstance(prompt, TextPrompt | Passages):
            return ""
        side = prompt.side if isinstance(prompt, Passages) else pooling.input_type
        named = [prompts[name] for name in _PROMPT_NAMES.get(side, ()) if name in prompts]
        return next(filter(None, named), "") if named else self._saved.default_prompt

    def _unpooled_tokens(self, prompt: Prompt, prefix: str) -> int:
        if self._saved.pools_prompt or not prefix or isinstance(prompt, ChatPrompt):
            return 0
        if not self._can_leave_prompt_out:
            raise unsupported(
                "input",
                "This model leaves its prompts out of the pooling (`include_prompt`), which only "
                "the portable engine can do. Start the server with --engine portable.",
            )
        return len(self._tokenizer.encode(prefix, True)) - bool(self._tokenizer.frame_ids[1])

    def _with_frame(self, prompt: Prompt) -> Prompt:
        """Ids that lack it are most often another tokenizer's, and would embed as nonsense."""
        if not isinstance(prompt, TokenPrompt) or prompt.add_special_tokens is False:
            return prompt
        ids, (before, after) = prompt.ids, self._tokenizer.frame_ids
        if self._saved.template_options is not None or not ids:
            return prompt
        if ids[: len(before)] == before and ids[len(ids) - len(after) :] == after:
            return prompt
        if prompt.add_special_tokens:
            return replace(prompt, ids=before + ids + after)
        raise invalid(
            "input",
            f"The token ids in `input` lack those that this model puts round every text ({before} "
            f"and {after}), so they may be another tokenizer's. Send text: with LangChain, set "
            "check_embedding_ctx_length=False. If they are this model's, set `add_special_tokens` "
            "to true to have those added, or to false to embed the ids as they are.",
        )

    def _prefixed(self, prompt: Prompt, prefix: str) -> Prompt:
        """With the model's template round it, if text goes through that."""
        if not isinstance(prompt, TextPrompt | Passages):
            return prompt
        if (options := self._saved.template_options) is None:
            if isinstance(prompt, TextPrompt):
                return replace(prompt, text=prefix + prompt.text)
            return replace(prompt, texts=[prefix + prompt.texts[0], *prompt.texts[1:]])
        if isinstance(prompt, Passages) and any(prompt.limits):
            field = "max_tokens_per_doc" if prompt.limits[-1] else "max_tokens_per_query"
            raise unsupported(field, f"`{field}` cannot be used with a model that has a template.")
        texts = prompt.texts if isinstance(prompt, Passages) else [prompt.text]
        roles = ("query", "document") if len(texts) == 2 else ("user",)
        messages = [Message(role, [text]) for role, text in zip(roles, texts, strict=True)]
        return ChatPrompt(
            [Message("system", [prefix]), *messages] if prefix else messages,
            template_kwargs=json.dumps({n: options[n] for n in options.keys() - _NOT_VARIABLES}),
            add_generation_prompt=options.get("add_generation_prompt", False),
        )

    def _frame(self, prompt: Prompt, must_fit: bool, field: str) -> Framed:
        if isinstance(prompt, Passages):
            self._check_length(
                field, sum(map(len, prompt.texts)), must_fit and not any(prompt.limits)
            )
            return self._tokenizer.frame(prompt.texts, True).limited(prompt.limits)
        text = self._text_or_ids(prompt, must_fit)
        if not isinstance(text, str):
            return Framed.of_ids(text, self._tokenizer.special_ids)
        self._check_length(field, len(text), must_fit)
        return self._tokenizer.frame([text], getattr(prompt, "add_special_tokens", False))

    def _ending_length(self, chat: ChatPrompt, ids: list[int]) -> int:
        """Of what the template writes after the last message. A decoder is read at its end."""
        blank = replace(chat, messages=[*chat.messages[:-1], Message(chat.messages[-1].role, [""])])
        pairs = zip(ids[::-1], self.tokenize(blank)[::-1], strict=False)
        return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
