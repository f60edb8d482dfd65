"""What every parser is, and a helper for those that look for tags."""

from dataclasses import dataclass, field
from typing import Protocol

from shared.outputs import CallDelta


@dataclass(slots=True)
class Parsed:
    content: str = ""
    reasoning: str = ""
    calls: list[CallDelta] = field(default_factory=list)


class Parser(Protocol):
    def push(self, text: str, token: int, last: bool) -> Parsed:
        """Called once for each token. After the last, nothing may be left held back."""


def split_before(tag: str, text: str, last: bool) -> tuple[str, str]:
    """Cut `text` where `tag` begins, or where it may yet turn out to begin."""
    if (at := text.find(tag)) < 0:
        starts = () if last else range(max(0, len(text) - len(tag) + 1), len(text))
        at = next((start for start in starts if tag.startswith(text[start:])), len(text))
    return text[:at], text[at:]
