"""Text to token ids and back, over a model's tokenizer. Several threads use it at once."""

from collections.abc import Callable, Mapping
from functools import cached_property
from itertools import pairwise, zip_longest
from typing import Any

from llguidance import LLTokenizer

from engine_worker.processing.text.control_tokens import AddedToken, ControlTokens, Pieces
from engine_worker.processing.text.detokenizer import REPLACEMENT
from engine_worker.processing.text.framing import Framed
from shared.errors import StartError

_NAMED_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token")
_NEEDS_TOKENIZER_FILE = "a pooling model needs a tokenizer that has a tokenizer.json form"

# The arguments of an `LLTokenizer`: a tokenizer.json, the number of ids, and the end tokens.
GrammarVocabulary = tuple[str, int, list[int] | None]


class Tokenizer:
    """Works with any tokenizer of transformers or vLLM. Ids that it lacks decode to nothing."""

    grammar_tokenizer: LLTokenizer | None = None
    control_tokens = ControlTokens({}, "", ())
    # The control tokens before which a text can be cut, with no change to its ids.
    boundary_tokens: Mapping[str, int] = {}
    chat_template = ""
    # Set where text can turn into a control token as the tokenizer normalizes it.
    normalize: Callable[[str], str] | None = None

    def __init__(self, hf_tokenizer: Any, eos_token_ids: frozenset[int] = frozenset()) -> None:
        self._hf_tokenizer = hf_tokenizer
        self.chat_template = str(getattr(hf_tokenizer, "chat_template", None) or "")
        vocabulary: dict[str, int] = hf_tokenizer.get_vocab()
        self._names = {token: name for name, token in vocabulary.items()}
        # Tokens that are part of a character can share a name, and then only one is listed.
        for token in set(range(len(hf_tokenizer))) - self._names.keys():
            if name := hf_tokenizer.convert_ids_to_tokens([token])[0]:
                self._names[token] = REPLACEMENT if isinstance(name, bytes) else name
        self.last_id = max(self._names)
        self.longest_token = max(map(len, vocabulary))  # in characters
        added = getattr(hf_tokenizer, "added_tokens_decoder", {})
        self.special_ids = frozenset(
            [*hf_tokenizer.all_special_ids, *(token for token in added if added[token].special)]
        )
        self.special_tokens = {self._names[t]: t for t in self.special_ids if t in self._names}
        tokens = {
            self._names[t]: AddedToken(t, t in self.special_ids, t < hf_tokenizer.vocab_size)
            for t in (self.special_ids | added.keys()) & self._names.keys()
        }
        self.control_tokens = ControlTokens(tokens, self.chat_template, eos_token_ids)

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return list(self._hf_tokenizer.encode(text, add_special_tokens=add_special_tokens))

    def encode_pieces(self, pieces: Pieces) -> list[int]:
        """A text is tokenized in parts, of which none has a whole control token."""
        ids, spelled = [], self.control_tokens.pattern
        for text, control_id in zip_longest(pieces.texts, pieces.control_ids):
            cuts = [0, *(found.start() + 1 for found in spelled.finditer(text)), len(text)]
            for start, end in pairwise(cuts) if text else ():
                ids += self.encode(text[start:end], add_special_tokens=False)
            ids += [] if control_id is None else [control_id]
        return ids

    def framed(self, ids: list[int]) -> list[int]:
        before, after = self.frame_ids
        return before + ids + after

    @cached_property
    def frame_ids(self) -> tuple[list[int], list[int]]:
        """What `add_special_tokens` puts before a text, and after it."""
        inner, whole = self.encode("a", False), self.encode("a", True)
        start = whole.index(inner[0])
        return whole[:start], whole[start + len(inner) :]

    def grammar_vocabulary(self) -> GrammarVocabulary | None:
        """From this, another process can make the same `grammar_tokenizer`."""
        return None

    def frame(self, texts: list[str], add_special_tokens: bool) -> Framed:
        """One text or a pair."""
        raise StartError(_NEEDS_TOKENIZER_FILE)

    def fold_case(self) -> None:
        raise StartError(_NEEDS_TOKENIZER_FILE)

    def decode(self, ids: list[int]) -> str:
        """Leaves special tokens out."""
        return self.decode_with_special([token for token in ids if token not in self.special_ids])

    def decode_with_special(self, ids: list[int]) -> str:
        """Writes special tokens out."""
        known = [token for token in ids if token in self._names]
        return str(self._hf_tokenizer.decode(known, skip_special_tokens=False))

    def fixed_text(self, token: int) -> str:
        """Whole characters that no neighbouring token can change, or else nothing."""
        return ""

    def piece(self, token: int) -> bytes:
        return self.decode_with_special([token]).encode()

    def names(self, ids: list[int]) -> list[str]:
        return [self._names.get(token, "") for token in ids]

    def info(self) -> dict[str, Any]:
        hf_tokenizer = self._hf_tokenizer
        return {
            # vLLM wraps a tokenizer in subclasses of its own.
            "tokenizer_class": type(hf_tokenizer).__name__.rpartition("Cached")[2],
            "chat_template": getattr(hf_tokenizer, "chat_template", None),
            **{name: getattr(hf_tokenizer, name, None) for name in _NAMED_TOKENS},
        }
