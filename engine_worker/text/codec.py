"""Text to token ids and back, over a model's tokenizer."""

from typing import Any, Protocol

from tokenizers import Tokenizer


class Codec(Protocol):
    """Used from several threads at once."""

    @property
    def longest_token(self) -> int:
        """In characters."""

    def encode(self, text: str, add_special_tokens: bool) -> list[int]: ...

    def decode(self, ids: list[int]) -> str:
        """Leaves out special tokens, and ids that the tokenizer lacks."""


def codec_for(tokenizer: Any) -> Codec:
    return _RustCodec(tokenizer) if hasattr(tokenizer, "backend_tokenizer") else _Codec(tokenizer)


class _RustCodec:
    """Goes round transformers' wrapper, which makes a decode eight times slower."""

    def __init__(self, tokenizer: Any) -> None:
        # A copy, because the wrapper changes the truncation and padding of its own.
        self._backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._backend.no_truncation()
        self._backend.no_padding()
        self.longest_token = max(map(len, self._backend.get_vocab()))

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # Unlike `encode`, this releases the GIL, so a long prompt does not stall the engine.
        [encoding] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        ids: list[int] = encoding.ids
        return ids

    def decode(self, ids: list[int]) -> str:
        text: str = self._backend.decode(ids)
        return text


class _Codec:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        vocabulary = tokenizer.get_vocab()
        self._last_id = max(vocabulary.values())
        self.longest_token = max(map(len, vocabulary))

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens))

    def decode(self, ids: list[int]) -> str:
        known = [token for token in ids if token <= self._last_id]
        return str(self._tokenizer.decode(known, skip_special_tokens=True))
