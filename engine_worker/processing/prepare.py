"""The part of `prepare` that all engines share: tokenize, truncate, check and set the budget."""

import bisect
import json
from collections.abc import Callable

from msgspec.structs import replace

from engine_worker.engines.protocol import Engine
from engine_worker.processing.grammars.schemas import enforceable
from engine_worker.processing.parsing import think
from engine_worker.processing.text.control_tokens import Pieces
from engine_worker.processing.text.guard import Guard, Render
from engine_worker.processing.text.id_cache import NOT_CACHED, IdCache, Salt
from engine_worker.processing.text.tokenizer import Tokenizer
from shared.capabilities import Capabilities
from shared.errors import ErrorCode, Failure, RequestError, invalid
from shared.prompts import ChatPrompt, Passages, Prompt, TextPrompt, TokenPrompt
from shared.sampling import NEUTRAL, Sampling
from shared.settings import PromptPolicy
from shared.wire import Parsing, PreparedRequest

# Text that cannot fit the context is tokenized only to be cut or counted, and only up to this
# length, because a megabyte costs about a second.
MAX_OVERLONG_CHARS = 4_000_000
# A chat that must be cut leaves up to this part of the context to its answer.
ANSWER_PART = 0.25


class Preparer:
    def __init__(
        self,
        limits: Capabilities,
        tokenizer: Tokenizer,
        policy: PromptPolicy,
        render: Render,
    ) -> None:
        self._limits = limits
        self._tokenizer = tokenizer
        self._policy = policy
        self._id_cache = IdCache(tokenizer)
        self._render: Callable[[ChatPrompt, Salt], str | list[int] | Pieces] = render
        if tokenizer.control_tokens.ids and not policy.trusts_control_tokens:
            self._render = Guard(tokenizer, render, json.loads(policy.template_kwargs)).render

    def tokenize(self, prompt: Prompt, must_fit: bool = False) -> list[int]:
        return self._tokenize(prompt, must_fit, NOT_CACHED)

    def prepare(
        self, prompt: Prompt, sampling: Sampling, whole_ids: list[int] | None = None
    ) -> PreparedRequest:
        """An engine that tokenized the prompt itself, as for images, passes `whole_ids`."""
        field = field_of(prompt, sampling)
        must_fit = not (sampling.truncate_prompt_tokens or self._policy.middle_truncation)
        is_from_text = whole_ids is None and not isinstance(prompt, TokenPrompt)
        if whole_ids is None:
            whole_ids = self._tokenize(prompt, must_fit, sampling.cache_salt)
        ids = self._without_middle(self._truncate(whole_ids, sampling))
        self._check(field, ids, is_from_text)
        echo = ""
        if sampling.echo:
            is_as_typed = isinstance(prompt, TextPrompt) and len(ids) == len(whole_ids)
            echo = (
                getattr(prompt, "text", "")
                if is_as_typed
                else self._tokenizer.decode_with_special(ids)
            )
        if sampling.grammar:
            sampling = replace(sampling, grammar=enforceable(sampling.grammar))
        parsing = None
        if isinstance(prompt, ChatPrompt):
            parsing = Parsing(
                prompt.tools, prompt.template_kwargs, is_past_reasoning=_continues_content(prompt)
            )
        return PreparedRequest(
            ids, sampling, self._budget(field, len(ids), sampling), parsing, echo
        )

    def _tokenize(self, prompt: Prompt, must_fit: bool, salt: Salt) -> list[int]:
        text = self._text_or_ids(prompt, must_fit, salt)
        if not isinstance(text, str):
            return text
        self._check_length(field_of(prompt), len(text), must_fit)
        return self._id_cache.encode(text, getattr(prompt, "add_special_tokens", False), salt)

    def _text_or_ids(
        self, prompt: Prompt, must_fit: bool, salt: Salt = NOT_CACHED
    ) -> str | list[int]:
        assert not isinstance(prompt, Passages)
        if not isinstance(prompt, ChatPrompt):
            return prompt.text if isinstance(prompt, TextPrompt) else prompt.ids
        if not isinstance(rendered := self._render(prompt, salt), Pieces):
            return rendered
        self._check_length(prompt.field, sum(map(len, rendered.texts)), must_fit)
        ids = self._id_cache.encode_pieces(rendered, salt)
        return self._tokenizer.framed(ids) if prompt.add_special_tokens else ids

    def _check_length(self, field: str, chars: int, must_fit: bool) -> None:
        fewest = chars // self._tokenizer.longest_token
        if fewest > self._limits.max_model_len and (must_fit or chars > MAX_OVERLONG_CHARS):
            raise self._too_long(field, fewest, f"at least {fewest} for `{field}` alone")

    def _truncate(self, ids: list[int], sampling: Sampling) -> list[int]:
        if (keep := sampling.truncate_prompt_tokens) == -1:
            keep = max(1, self._limits.max_model_len - (sampling.max_tokens or 1))
        if keep:
            return ids[-keep:] if sampling.truncation_side == "left" else ids[:keep]
        return ids

    def _without_middle(self, ids: list[int]) -> list[int]:
        if (keep := self._policy.middle_truncation) and len(ids) > keep:
            return ids[: keep // 2] + ids[keep // 2 - keep :]
        return ids

    def _check(self, field: str, ids: list[int], is_from_text: bool = False) -> None:
        if not ids:
            raise invalid(field, f"`{field}` has no tokens.")
        if (limit := self._policy.max_tokens) and len(ids) > limit:
            message = (
                f"This server's maximum prompt length is {limit} tokens, but `{field}` has "
                f"{len(ids)}."
            )
            code = ErrorCode.PROMPT_TOO_LONG
            raise RequestError.of(Failure(code, message, field, tokens=(len(ids), limit)))
        # An id past the embedding table would crash the engine, and some tokenizers have those.
        if not is_from_text or self._tokenizer.last_id >= self._limits.vocab_size:
            for token in (min(ids), max(ids)):
                self._limits.check_token_id(field, token)

    def _budget(self, field: str, length: int, sampling: Sampling) -> int:
        room = self._limits.max_model_len - length
        asked = sampling.max_tokens
        if asked and sampling.stops_at_context:
            asked = min(asked, room)
        wanted = max(1, sampling.min_tokens, asked or 0)
        if wanted > room:
            need = f"{length + wanted}: {length} in `{field}` and {wanted} for the answer"
            raise self._too_long(field, length + wanted, need)
        if asked is not None:
            return asked
        return max(wanted, min(room, int(self._limits.sampling_defaults.get("max_tokens", room))))

    def _too_long(self, field: str, tokens: int, need: str) -> RequestError:
        limit, code = self._limits.max_model_len, ErrorCode.CONTEXT_LENGTH_EXCEEDED
        message = (
            f"This model's maximum context length is {limit} tokens, but the request needs {need}."
        )
        return RequestError.of(Failure(code, message, field, tokens=(tokens, limit)))


def _continues_content(chat: ChatPrompt) -> bool:
    if not chat.continue_final_message:
        return False
    text = "".join(part for part in chat.messages[-1].content if isinstance(part, str))
    return bool(text.strip()) and think.OPEN not in text.rpartition(think.CLOSE)[2]


def field_of(prompt: Prompt, sampling: Sampling = NEUTRAL) -> str:
    """Where a request has its prompt, for error messages."""
    if isinstance(prompt, ChatPrompt):
        return prompt.field
    if isinstance(prompt, Passages):
        return "documents"
    return "input" if sampling.pooling else "prompt"


def prepare_to_fit(engine: Engine, prompt: Prompt, sampling: Sampling) -> PreparedRequest:
    """If the request allows it, a chat that is too long loses its oldest turns."""
    try:
        return engine.prepare(prompt, sampling)
    except RequestError as error:
        is_too_long = error.failure.code == ErrorCode.CONTEXT_LENGTH_EXCEEDED
        if not (is_too_long and sampling.drops_old_turns and isinstance(prompt, ChatPrompt)):
            raise
    return engine.prepare(_without_old_turns(engine, prompt, sampling), sampling)


def _without_old_turns(engine: Engine, chat: ChatPrompt, sampling: Sampling) -> ChatPrompt:
    """The system message and the last turn stay. A turn begins with a message of the user's."""
    context, messages = engine.capabilities.max_model_len, chat.messages
    room = context - min(sampling.max_tokens or context, int(ANSWER_PART * context))
    system = messages[:1] if messages[0].role == "system" else []
    starts = [place for place, message in enumerate(messages) if message.role == "user"]

    def from_turn(start: int) -> ChatPrompt:
        return replace(chat, messages=system + messages[start:])

    def fits(start: int) -> bool:
        shorter = from_turn(start)
        is_hopeless = shorter.size > room * engine.tokenizer.longest_token
        return not is_hopeless and len(engine.tokenize(shorter)) <= room

    first = bisect.bisect_left(starts, True, hi=max(0, len(starts) - 1), key=fits)
    return from_turn(starts[first]) if starts else chat
