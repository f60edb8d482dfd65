"""Ends an answer's reasoning at its budget, by writing the closing marker for the model.

The engine then continues after that marker as it does after a crash, so this needs nothing of its
sampler, and holds under a grammar.
"""

import codecs
from typing import NamedTuple

from engine_worker.processing.parsing import think
from engine_worker.processing.text.tokenizer import Tokenizer

# A grammar would refuse a marker in the middle of a character, so one may be finished first.
MAX_EXTRA_TOKENS = 3


class ReasoningFormat(NamedTuple):
    start: str
    ends: tuple[str, ...]  # any of them ends the reasoning
    closings: tuple[str, ...]  # the first ends it, and each next one if the model then starts again


THINK_TAGS = ReasoningFormat(think.OPEN, (think.CLOSE,), (think.CLOSE,))


class ThinkingBudget:
    """It depends on the tokens alone, so a resumed answer is closed at the same place."""

    def __init__(
        self, tokens: int, form: ReasoningFormat, prompt_ids: list[int], tokenizer: Tokenizer
    ) -> None:
        self._tokens_left = tokens
        self._form = form
        self._opening = form.start
        self._closings = list(form.closings)  # those that may yet be needed
        self._tokenizer = tokenizer
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._longest = max(map(len, form.ends))
        self._is_open = think.prompt_tail(prompt_ids, tokenizer).endswith(form.start)
        self._text = ""  # the end of the open block, or else all since the last one

    def closing_ids(self) -> list[int]:
        """What must come next in place of the model's own token, if anything."""
        is_in_character = self._decoder.getstate()[0] and self._tokens_left > -MAX_EXTRA_TOKENS
        if not self._is_open or self._tokens_left > 0 or is_in_character:
            return []
        return marker_ids(self._closings[0], self._tokenizer)

    def push(self, token: int) -> None:
        if not self._closings:
            return
        text = self._text + self._decoder.decode(self._tokenizer.piece(token))
        if self._is_open:
            self._tokens_left -= 1
            self._text = text[-self._longest :]
            if ends := [text.index(end) for end in self._form.ends if end in text]:
                self._is_open, self._text = False, text[min(ends) :]
                self._opening = self._closings.pop(0) + self._form.start
        elif (text := text.lstrip()).startswith(self._opening):
            self._is_open, self._text = True, ""
        elif self._opening.startswith(text):
            self._text = text
        else:
            self._closings.clear()  # the answer has begun


def marker_ids(marker: str, tokenizer: Tokenizer) -> list[int]:
    """Mistral's tokenizer would spell a special token out."""
    special = tokenizer.special_tokens.get(marker)
    return tokenizer.encode(marker, add_special_tokens=False) if special is None else [special]
