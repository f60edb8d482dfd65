"""Renders a chat so that its control tokens come from the template alone.

Most chats cannot spell one, and are rendered as they are. In any other, a random number goes in
wherever the client's text could be part of a control token. The tokens that are whole after
rendering are then the template's: the prompt is cut at those, and the number is taken out again.
"""

import functools
import re
import secrets
from collections.abc import Callable
from typing import Any

from engine_worker.processing.text.chat_text import answers_of, rewritten, texts_of
from engine_worker.processing.text.control_tokens import Pieces, any_of
from engine_worker.processing.text.id_cache import NOT_CACHED, Salt
from engine_worker.processing.text.tokenizer import Tokenizer
from shared.errors import invalid
from shared.prompts import ChatPrompt

MAX_MARKS = 1_000_000
MARK_DIGITS = 15  # digits pass through every filter unchanged, from `upper` to `tojson`

# Templates look schemas up by these words, so a mark in one would change more than the text.
_SCHEMA_WORDS = frozenset(
    {"type", "description", "properties", "required", "items", "enum", "default", "name", "title"}
    | {"string", "number", "integer", "boolean", "object", "array", "null"}
)
_TAGS = re.compile(r"</?\w+>")

# A renderer may keep what it has worked out, for later chats with the same salt.
Render = Callable[[ChatPrompt, Salt], str | list[int]]


class Guard:
    def __init__(
        self, tokenizer: Tokenizer, render: Render, trusted_variables: dict[str, Any]
    ) -> None:
        self._tokenizer = tokenizer
        self._control = control = tokenizer.control_tokens
        self._render = render
        self._trusted_variables = trusted_variables
        self._openings = "".join({name[0] for name in control.ids})
        self._opening = re.compile(f"[{re.escape(self._openings)}]")
        # A template may change the case of what it is given. With the first character outside
        # that group, `re` skips quickly to where one could begin.
        self._spelling = re.compile(
            "|".join(
                f"{re.escape(first)}(?i:{any_of(n[1:] for n in control.ids if n[0] == first)})"
                for first in self._openings
            )
        )

    def render(self, chat: ChatPrompt, salt: Salt) -> str | list[int] | Pieces:
        """Renderers that give ids, such as Mistral's and Harmony, keep text apart by themselves."""
        texts, answers = texts_of(chat, self._trusted_variables), answers_of(chat)
        in_answers = {name for answer in answers for name in self._spelled(answer)}
        if in_answers - self._control.answer_markers or any(map(self._spelled, texts)):
            return self._marked(chat, self._control.ids) or self._render(chat, salt)
        if not isinstance(prompt := self._render(chat, salt), str):
            return prompt
        written = self._control.pattern.findall(prompt)
        texts.update(answers)
        # Taking something out of a text, as some templates do, can join the rest into a token.
        may_rewrite = bool(in_answers) or _rewrites(self._template(chat))
        has_fragment = any(map(_fragments(frozenset(written)).may_join, texts))
        if has_fragment or (may_rewrite and any(map(self._opening.search, texts))):
            pieces = self._marked(chat, written)
            if pieces and pieces.control_ids != [self._control.ids[name] for name in written]:
                return pieces
        return prompt

    def _spelled(self, text: str) -> list[str]:
        return self._spelling.findall(text) or self._spelled_once_normalized(text)

    def _spelled_once_normalized(self, text: str) -> list[str]:
        normalize = self._tokenizer.normalize
        return self._spelling.findall(normalize(text)) if normalize else []

    def _template(self, chat: ChatPrompt) -> str:
        return chat.template or self._tokenizer.chat_template

    def _marked(self, chat: ChatPrompt, names: Any) -> Pieces | None:
        """`names` are the tokens that the template may begin, and the client's text go on with."""
        # The template may look for a tag that is no token, as many do for </think>.
        own_tags = set(_TAGS.findall(self._template(chat))) - self._control.ids.keys()
        marker = _Marker(self._opening, _fragments(frozenset(names)), chat.field)
        text = marker.rewrite_except(frozenset(own_tags))
        answer = marker.rewrite_except(self._control.answer_markers | own_tags)
        try:
            marked = rewritten(chat, self._trusted_variables, text, answer)
        except RecursionError:
            raise invalid(
                chat.field, f"A call's arguments in `{chat.field}` nest too deeply."
            ) from None
        if not isinstance(prompt := self._render(marked, NOT_CACHED), str):
            return None
        texts, control_ids = self._control.cut(prompt)
        return Pieces([text.replace(marker.mark, "") for text in texts], control_ids)


class _Fragments:
    """Knows the texts that could make one of some tokens together with what is next to them."""

    def __init__(self, names: frozenset[str]) -> None:
        lower = {name.lower() for name in names}
        self._longest = max(map(len, names), default=0)
        self._insides = "\0".join(name[1:] for name in lower)
        self._starts = tuple({name[:n] for name in lower for n in range(1, len(name))})
        self._ends = re.compile(any_of(name[n:] for name in lower for n in range(1, len(name))))

    def may_continue(self, text: str) -> bool:
        head = text.strip()[: self._longest].lower()
        is_inside = head != "" and head in self._insides and text not in _SCHEMA_WORDS
        return is_inside or bool(self._ends.match(head))

    def may_join(self, text: str) -> bool:
        tail = text.rstrip()[-self._longest :].lower()
        return tail.endswith(self._starts) or self.may_continue(text)


class _Marker:
    def __init__(self, opening: re.Pattern[str], fragments: _Fragments, field: str) -> None:
        self.mark = str(10 ** (MARK_DIGITS - 1) + secrets.randbelow(9 * 10 ** (MARK_DIGITS - 1)))
        self._opening = opening
        self._fragments = fragments
        self._field = field
        self._count = 0

    def rewrite_except(self, kept: frozenset[str]) -> Callable[[str], str]:
        """Marks each character that begins some token, except within the `kept` words."""
        pattern = _either(kept, self._opening.pattern)

        def rewrite(text: str) -> str:
            marked = pattern.sub(self._after_opening, text)
            if not self._fragments.may_continue(text):
                return marked
            start = len(marked) - len(marked.lstrip())  # so that `trim` still trims
            return marked[:start] + self.mark + marked[start:]

        return rewrite

    def _after_opening(self, found: re.Match[str]) -> str:
        if found[1]:
            return found[1]
        self._count += 1
        if self._count > MAX_MARKS:
            message = f"has over {MAX_MARKS} characters that may begin a control token"
            raise invalid(self._field, f"`{self._field}` {message}.")
        return found[0] + self.mark


_fragments = functools.lru_cache(64)(_Fragments)


@functools.lru_cache(64)
def _either(words: frozenset[str], pattern: str) -> re.Pattern[str]:
    return re.compile(f"({any_of(words)})|{pattern}")


@functools.lru_cache(64)
def _rewrites(template: str) -> bool:
    """A renderer that is no template, and so has no source here, may do anything."""
    return not template or "replace" in template or ("split" in template and "join" in template)
