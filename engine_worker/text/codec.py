"""Text to token ids and back, over a model's tokenizer. Several threads use it at once."""

import contextlib
import logging
from typing import Any, cast

import fastokens
from llguidance import LLTokenizer
from tokenizers import Tokenizer, decoders, normalizers

from engine_worker.text.detokenizer import REPLACEMENT
from engine_worker.text.framing import Framed
from shared.errors import StartError

log = logging.getLogger("headrace.worker")

_NAMED_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token")
_NEEDS_TOKENIZER_FILE = "a pooling model needs a tokenizer that has a tokenizer.json form"
_SAMPLES = (
    "",
    " It's 12345.67, and THEY'LL  say:\r\n\n\tdef f(x):\n        return x  ",
    "雪が降る。Caf\u00e9 cafe\u0301 \ufb01 ½\u00a0٣ Привет 😀\u200d",
)


def codec_for(
    tokenizer: Any, vocab_size: int, eos_token_ids: frozenset[int], generates: bool = True
) -> "Codec":
    if hasattr(tokenizer, "backend_tokenizer"):
        return _RustCodec(tokenizer, vocab_size, eos_token_ids, generates)
    return Codec(tokenizer)


class Codec:
    """Works with any tokenizer of transformers or vLLM. Ids that it lacks decode to nothing."""

    grammar_tokenizer: LLTokenizer | None = None

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        vocabulary: dict[str, int] = tokenizer.get_vocab()
        self._names = {token: name for name, token in vocabulary.items()}
        # Tokens that are part of a character can share a name, and then only one is listed.
        for token in set(range(len(tokenizer))) - self._names.keys():
            if name := tokenizer.convert_ids_to_tokens([token])[0]:
                self._names[token] = REPLACEMENT if isinstance(name, bytes) else name
        self.longest_token = max(map(len, vocabulary))  # in characters
        added = getattr(tokenizer, "added_tokens_decoder", {})
        self.special_ids = frozenset(
            [*tokenizer.all_special_ids, *(token for token in added if added[token].special)]
        )
        self.special_tokens = {self._names[t]: t for t in self.special_ids if t in self._names}

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens))

    def frame(self, texts: list[str], add_special_tokens: bool) -> Framed:
        """One text or a pair."""
        raise StartError(_NEEDS_TOKENIZER_FILE)

    def fold_case(self) -> None:
        raise StartError(_NEEDS_TOKENIZER_FILE)

    def decode(self, ids: list[int]) -> str:
        """Leaves special tokens out."""
        return self.spell([token for token in ids if token not in self.special_ids])

    def spell(self, ids: list[int]) -> str:
        """Writes special tokens out."""
        known = [token for token in ids if token in self._names]
        return str(self._tokenizer.decode(known, skip_special_tokens=False))

    def fixed_text(self, token: int) -> str:
        """Whole characters that no neighbouring token can change, or else nothing."""
        return ""

    def piece(self, token: int) -> bytes:
        return self.spell([token]).encode()

    def names(self, ids: list[int]) -> list[str]:
        return [self._names.get(token, "") for token in ids]

    def info(self) -> dict[str, Any]:
        tokenizer = self._tokenizer
        return {
            # vLLM wraps a tokenizer in subclasses of its own.
            "tokenizer_class": type(tokenizer).__name__.rpartition("Cached")[2],
            "chat_template": getattr(tokenizer, "chat_template", None),
            **{name: getattr(tokenizer, name, None) for name in _NAMED_TOKENS},
        }


class _RustCodec(Codec):
    """Goes round transformers' wrapper, which makes a decode eight times slower."""

    def __init__(
        self, tokenizer: Any, vocab_size: int, eos_token_ids: frozenset[int], generates: bool
    ) -> None:
        super().__init__(tokenizer)
        # A copy, because the wrapper changes the truncation and padding of its own.
        self._backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._backend.no_truncation()
        self._backend.no_padding()
        self._is_byte_level = isinstance(self._backend.decoder, decoders.ByteLevel)
        self._fixed_texts: dict[int, str] = {}  # it can grow only to the vocabulary
        self._quick = _quick_encoder(self._backend) if generates else None
        if not generates:
            return
        try:
            self.grammar_tokenizer = LLTokenizer(
                self._backend.to_str(),
                n_vocab=max(vocab_size, max(self._names) + 1),
                eos_token=sorted(eos_token_ids) or None,
            )
        except ValueError as error:
            log.warning("Structured output is off, as llguidance lacks this tokenizer: %s", error)

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        if self._quick:
            with contextlib.suppress(ValueError):  # it refuses bytes that the vocabulary lacks
                return cast(list[int], self._quick.encode(text, add_special_tokens).ids)
        # Unlike `encode`, this releases the GIL, so a long prompt does not stall the engine.
        [encoding] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        ids: list[int] = encoding.ids
        return ids

    def frame(self, texts: list[str], add_special_tokens: bool) -> Framed:
        inputs = [tuple(texts) if len(texts) == 2 else texts[0]]
        [encoding] = self._backend.encode_batch_fast(inputs, add_special_tokens=add_special_tokens)
        has_types = len(texts) == 2 and "token_type_ids" in self._tokenizer.model_input_names
        return Framed(encoding.ids, encoding.sequence_ids, encoding.type_ids if has_types else [])

    def fold_case(self) -> None:
        steps = [normalizers.Lowercase(), self._backend.normalizer]
        self._backend.normalizer = normalizers.Sequence([s for s in steps if s is not None])
        self._quick = None  # it was made before

    def decode(self, ids: list[int]) -> str:
        text: str = self._backend.decode(ids, skip_special_tokens=True)
        return text

    def spell(self, ids: list[int]) -> str:
        text: str = self._backend.decode(ids, skip_special_tokens=False)
        return text

    def fixed_text(self, token: int) -> str:
        if (text := self._fixed_texts.get(token)) is None:
            text = self.decode([token]) if self._is_byte_level else ""
            self._fixed_texts[token] = text = "" if REPLACEMENT in text else text
        return text

    def piece(self, token: int) -> bytes:
        """A decode would lose a leading space, and the bytes of a partial character."""
        exact = self.grammar_tokenizer
        if exact is None or token not in self._names or exact.is_special_token(token):
            return super().piece(token)
        return exact.decode_bytes([token])


def _quick_encoder(backend: Tokenizer) -> fastokens.Tokenizer | None:
    """Several times faster, for the tokenizers that it knows and on which it agrees."""
    samples = [
        *_SAMPLES,
        *(f"a {t.content} b" for t in backend.get_added_tokens_decoder().values()),
    ]
    with contextlib.suppress(ValueError):
        quick = fastokens.Tokenizer.from_json_str(backend.to_str())
        if all(
            quick.encode(text, framed).ids == backend.encode(text, add_special_tokens=framed).ids
            for text in samples
            for framed in (False, True)
        ):
            return quick
    log.debug("fastokens does not match this tokenizer, and is not used")
    return None
