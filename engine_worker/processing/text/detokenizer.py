"""Incremental detokenizing.

`tokenizers.decoders.DecodeStream` is not used: it cannot give up held text when an answer ends,
holds without limit, and raises on some runs of invalid bytes.
"""

from collections.abc import Callable

REPLACEMENT = "\ufffd"
PROMPT_CONTEXT_TOKENS = 8
# Held tokens are decoded again at each step, so a run that never makes text must be cut off.
MAX_HELD_TOKENS = 64


class Detokenizer:
    """Decodes new tokens after the previous ones, because their spacing can depend on those."""

    def __init__(
        self,
        decode: Callable[[list[int]], str],
        prompt_ids: list[int],
        fixed_text: Callable[[int], str] = lambda _: "",
    ) -> None:
        self._decode = decode
        self._fixed_text = fixed_text
        self._held: list[int] = []
        # A context that began inside a character could spoil the bytes after it.
        for length in range(PROMPT_CONTEXT_TOKENS, PROMPT_CONTEXT_TOKENS + 4):
            self._context = prompt_ids[-length:]
            self._context_text = decode(self._context)
            if not self._context_text.startswith(REPLACEMENT):
                break

    def push(self, token: int) -> str:
        """The text that `token` completes. Part of a character is held back."""
        text = self._fixed_text(token)
        if text and not self._held and not self._context_text.endswith(REPLACEMENT):
            self._context, self._context_text = [token], text
            return text
        self._held.append(token)
        text = self._decode(self._context + self._held)
        if text.endswith(REPLACEMENT) and len(self._held) < MAX_HELD_TOKENS:
            return ""
        return self._release(text)

    def flush(self) -> str:
        return self._release(self._decode(self._context + self._held)) if self._held else ""

    def _release(self, text: str) -> str:
        known = self._context_text
        while not text.startswith(known):  # the context ended inside a character
            known = known[:-1]
        new_text = text[len(known) :]
        if new_text:
            self._context = self._held
            self._context_text = self._decode(self._held)
        elif len(self._context) < MAX_HELD_TOKENS:
            # A token with no text yet, such as a leading space, may still shape the next.
            self._context += self._held
        self._held = []
        return new_text
