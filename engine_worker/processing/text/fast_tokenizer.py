"""The `Tokenizer` for a tokenizer that has a tokenizer.json form, which nearly all have."""

import contextlib
from typing import Any, cast

import fastokens
from llguidance import LLTokenizer
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, normalizers

from engine_worker import log
from engine_worker.processing.text.control_tokens import Pieces
from engine_worker.processing.text.detokenizer import REPLACEMENT
from engine_worker.processing.text.framing import Framed
from engine_worker.processing.text.plain_encoder import PlainEncoder
from engine_worker.processing.text.tokenizer import GrammarVocabulary, Tokenizer
from engine_worker.processing.text.tokenizer_file import own_definition

# Unicode makes this a lower case of S, as in "'S". fastokens does not, and so splits elsewhere.
_SPLIT_OTHERWISE = "\N{LATIN SMALL LETTER LONG S}"
_SAMPLES = (
    "",
    " It's 12345.67, and THEY'LL  say:\r\n\n\tdef f(x):\n        return x  ",
    "雪が降る。Caf\u00e9 cafe\u0301 \ufb01 ½\u00a0٣ Привет 😀\u200d",
)


def wrap_tokenizer(
    hf_tokenizer: Any,
    vocab_size: int,
    eos_token_ids: frozenset[int],
    generates: bool = True,
    revision: str | None = None,
) -> Tokenizer:
    if hasattr(hf_tokenizer, "backend_tokenizer"):
        backend = Backend.from_str(own_definition(hf_tokenizer, revision))
        return _FastTokenizer(hf_tokenizer, backend, vocab_size, eos_token_ids, generates)
    return Tokenizer(hf_tokenizer, eos_token_ids)


class _FastTokenizer(Tokenizer):
    """Goes round transformers' wrapper, which makes a decode eight times slower."""

    def __init__(
        self,
        hf_tokenizer: Any,
        backend: Backend,
        vocab_size: int,
        eos_token_ids: frozenset[int],
        generates: bool,
    ) -> None:
        super().__init__(hf_tokenizer, eos_token_ids)
        self._backend = backend
        self._backend.no_truncation()
        self._backend.no_padding()
        self._is_byte_level = isinstance(self._backend.decoder, decoders.ByteLevel)
        self._fixed_texts: dict[int, str] = {}  # it can grow only to the vocabulary
        self._quick = _quick_encoder(self._backend) if generates else None
        self._set_up_plain_text()
        if not generates:
            return
        self.boundary_tokens = _boundary_tokens(backend, self.control_tokens.ids)
        self._id_count, self._eos_ids = max(vocab_size, self.last_id + 1), sorted(eos_token_ids)
        try:
            self.grammar_tokenizer = LLTokenizer(*self.grammar_vocabulary())
        except ValueError as error:
            log.warning("Structured output is off, as llguidance lacks this tokenizer: %s", error)

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        if self._quick and _SPLIT_OTHERWISE not in text:
            with contextlib.suppress(ValueError):  # it refuses bytes that the vocabulary lacks
                return cast(list[int], self._quick.encode(text, add_special_tokens).ids)
        # Unlike `encode`, this releases the GIL, so a long prompt does not stall the engine.
        [encoding] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        ids: list[int] = encoding.ids
        return ids

    def encode_pieces(self, pieces: Pieces) -> list[int]:
        return self._plain.encode(pieces)

    def grammar_vocabulary(self) -> GrammarVocabulary:
        return self._backend.to_str(), self._id_count, self._eos_ids or None

    def frame(self, texts: list[str], add_special_tokens: bool) -> Framed:
        inputs = [tuple(texts) if len(texts) == 2 else texts[0]]
        [encoding] = self._backend.encode_batch_fast(inputs, add_special_tokens=add_special_tokens)
        has_types = len(texts) == 2 and "token_type_ids" in self._hf_tokenizer.model_input_names
        return Framed(encoding.ids, encoding.sequence_ids, encoding.type_ids if has_types else [])

    def fold_case(self) -> None:
        steps = [normalizers.Lowercase(), self._backend.normalizer]
        self._backend.normalizer = normalizers.Sequence([s for s in steps if s is not None])
        self._quick = None  # it was made before
        self._set_up_plain_text()

    def decode(self, ids: list[int]) -> str:
        text: str = self._backend.decode(ids, skip_special_tokens=True)
        return text

    def decode_with_special(self, ids: list[int]) -> str:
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

    def _set_up_plain_text(self) -> None:
        backend, control_ids = self._backend, set(self.control_tokens.ids.values())
        self._plain = PlainEncoder(backend, control_ids, self._hf_tokenizer.unk_token_id)
        added = backend.get_added_tokens_decoder()
        reads_normalized = isinstance(backend.model, models.Unigram) or any(
            added[token].normalized for token in control_ids & added.keys()
        )
        if reads_normalized and backend.normalizer is not None:
            self.normalize = backend.normalizer.normalize_str


def _boundary_tokens(backend: Backend, control_ids: dict[str, int]) -> dict[str, int]:
    """Those that are found whatever precedes them, and that leave it as it is."""
    added = backend.get_added_tokens_decoder().values()
    names = {token.content for token in added}
    firsts = {name[0] for name in control_ids}
    endings = {name[n:] for name in names for n in range(1, len(name)) if name[n] in firsts}
    beginnings = {name[:end] for name in names for end in range(1, len(name))}

    def overlaps(name: str) -> bool:
        """Whether another added token could take all or a part of it."""
        is_straddled = any(name.startswith(end) or end.startswith(name) for end in endings)
        return is_straddled or name in beginnings

    return {
        name: control_ids[name]
        for token in added
        if (name := token.content) in control_ids
        and not (token.lstrip or token.single_word or token.normalized or name[0].isspace())
        and not overlaps(name)
    }


def _quick_encoder(backend: Backend) -> fastokens.Tokenizer | None:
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
