"""Tells a model's control tokens from the rest of its vocabulary, and finds them in text."""

import itertools
import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

# Models also add plain words and runs of white space to a vocabulary.
_MARKER = re.compile(r"<\S+>|\[\S+\]|｜\S+｜")
_TAG = re.compile(r"</?[\w:]+>")
# Names of what a model writes inside an answer, and of what stands between messages.
_WITHIN_ANSWER = re.compile(r'think|thought|reason|channel|call|tool.sep|arg[_s]|python|dsml|box|"')
_AROUND_MESSAGES = re.compile(r"system|user|human|assistant|response|result|turn|image|video|audio")


class AddedToken(NamedTuple):
    id: int
    is_special: bool
    is_in_vocabulary: bool  # of the tokenizer's model, and not only added to it


class Pieces(NamedTuple):
    """A prompt, cut at its control tokens. Each text is plain text, whatever it spells."""

    texts: list[str]
    control_ids: list[int]  # one between each two texts


class ControlTokens:
    def __init__(
        self, added: dict[str, AddedToken], template: str, eos_token_ids: Collection[int]
    ) -> None:
        self.ids = {name: t.id for name, t in added.items() if _is_control(name, t, template)}
        # Clients get these as text, and send them back in the assistant's messages.
        self.answer_markers = frozenset(
            name
            for name, token in self.ids.items()
            if token not in eos_token_ids and _is_answer_marker(name, added[name], template)
        )
        self.pattern = re.compile(f"({any_of(self.ids)})")

    def cut(self, text: str) -> Pieces:
        parts = self.pattern.split(text)
        return Pieces(parts[::2], [self.ids[name] for name in parts[1::2]])


def any_of(words: Iterable[str]) -> str:
    """A pattern for the longest of them. It is a trie, as `re` would try each word in turn."""
    listed = sorted(set(words))
    branches: list[str] = [
        re.escape(first) + any_of(word[1:] for word in group)
        for first, group in itertools.groupby(filter(None, listed), lambda word: word[0])
    ]
    if not branches:
        return "" if listed else "(?!)"
    is_optional = listed[0] == ""
    if len(branches) == 1 and not is_optional:
        return branches[0]
    return f"(?:{'|'.join(branches)}){'?' * is_optional}"


def _is_control(name: str, token: AddedToken, template: str) -> bool:
    if token.is_special:
        return len(name.strip()) > 1
    # Gemma was trained to read HTML's tags as single tokens.
    is_markup = token.is_in_vocabulary and _TAG.fullmatch(name) and name not in template
    return bool(_MARKER.fullmatch(name)) and not is_markup


def _is_answer_marker(name: str, token: AddedToken, template: str) -> bool:
    if _WITHIN_ANSWER.search(name.lower()):
        return True
    may_frame = token.is_special or name in template or _AROUND_MESSAGES.search(name.lower())
    return bool(_TAG.fullmatch(name)) and not may_frame
