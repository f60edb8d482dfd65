"""Reasoning in a <think> block at the start of an answer."""

from engine_worker.processing.parsing.hermes import HermesCalls
from engine_worker.processing.parsing.parser import Parsed, split_before
from engine_worker.processing.text.tokenizer import Tokenizer

OPEN, CLOSE = "<think>", "</think>"


def opens_think_block(prompt_ids: list[int], tokenizer: Tokenizer) -> bool:
    """Some templates write the opening tag themselves."""
    return prompt_tail(prompt_ids, tokenizer).endswith(OPEN)


def prompt_tail(prompt_ids: list[int], tokenizer: Tokenizer) -> str:
    """Enough of its end to hold a marker."""
    return tokenizer.decode_with_special(prompt_ids[-12:]).rstrip()


class ThinkParser:
    """Passes what follows the block on to `calls`, if there is one."""

    def __init__(self, is_open: bool, calls: HermesCalls | None, may_open: bool = True) -> None:
        self._may_open = may_open and not is_open
        self._is_open = is_open
        self._calls = calls
        self._held = ""

    def push(self, text: str, token: int, last: bool) -> Parsed:
        parsed = Parsed()
        text, self._held = self._held + text, ""
        if self._may_open:
            start = text.lstrip()
            if start.startswith(OPEN):
                text, self._is_open = start.removeprefix(OPEN), True
            elif OPEN.startswith(start) and not last:
                self._held = text
                return parsed
            self._may_open = False
        if self._is_open:
            parsed.reasoning, rest = split_before(CLOSE, text, last)
            if not rest.startswith(CLOSE):
                self._held = rest
                return parsed
            text, self._is_open = rest.removeprefix(CLOSE), False
        if self._calls:
            self._calls.push(text, last, parsed)
        else:
            parsed.content = text
        return parsed
