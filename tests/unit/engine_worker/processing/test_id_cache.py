"""Ids from the cache are those of the whole prompt, and each key has its own."""

from unittest import mock

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, processors

from engine_worker.processing.text.control_tokens import Pieces
from engine_worker.processing.text.fast_tokenizer import wrap_tokenizer
from engine_worker.processing.text.id_cache import FEWEST_CHARS, NOT_CACHED, IdCache
from tests.support.smollm import END, VOCABULARY

PADDING = "a" * FEWEST_CHARS
AWKWARD = [
    AddedToken("<s>", normalized=False, special=True),
    AddedToken("<left>", lstrip=True, normalized=False, special=True),
    AddedToken("<right>", rstrip=True, normalized=False, special=True),
    AddedToken("<word>", single_word=True, normalized=False, special=True),
    AddedToken("<norm>", normalized=True, special=True),
    AddedToken("[inner]", normalized=False, special=True),
    AddedToken("b[in", normalized=False),
]
PARTS = [*(token.content for token in AWKWARD), "<|im_start|>", "<|im_end|>", *"ab \n<", "  "]
TEXTS = st.lists(st.sampled_from(PARTS), max_size=12).map("".join)


@pytest.fixture(scope="module")
def smollm_codec(tokenizer):
    return wrap_tokenizer(tokenizer, VOCABULARY, frozenset({END}))


@pytest.fixture(scope="module", params=["byte level", "first", "prepend"])
def codec(request, smollm_codec):
    """The last two put a space before the first part, and before every part."""
    if request.param == "byte level":
        return smollm_codec
    pieces = ["<unk>", "▁", "▁a", "ab", *map(chr, range(10, 127))]
    vocabulary = {piece: n for n, piece in enumerate(pieces)}
    backend = Tokenizer(models.BPE(vocabulary, [("▁", "a"), ("a", "b")], unk_token="<unk>"))
    if request.param == "first":
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    else:
        backend.normalizer = normalizers.Prepend("▁")
    backend.add_tokens(AWKWARD)
    opening = [("<s>", backend.token_to_id("<s>"))]
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=opening)
    wrapped = wrap_tokenizer(
        transformers.PreTrainedTokenizerFast(tokenizer_object=backend), 200, frozenset()
    )
    assert wrapped.boundary_tokens.keys() == {"<s>", "<right>"}
    return wrapped


@given(before=TEXTS, after=TEXTS, is_framed=st.booleans())
def test_the_ids_are_those_of_the_whole_text(codec, before, after, is_framed):
    cache, text = IdCache(codec), before + PADDING + after
    for longer in (text, text + before):
        assert cache.encode(longer, is_framed, "a") == codec.encode(longer, is_framed)


@given(texts=st.lists(TEXTS, min_size=1, max_size=4), data=st.data())
def test_text_that_spells_a_control_token_stays_text(codec, texts, data):
    control = st.sampled_from(sorted(codec.control_tokens.ids.values()))
    pieces, cache = Pieces([*texts, PADDING], [data.draw(control) for _ in texts]), IdCache(codec)
    cache.encode("".join(pieces.texts), False, "a")
    assert cache.encode_pieces(pieces, "a") == codec.encode_pieces(pieces)


def tokenized(cache, codec, turns, salt):
    text = "".join(f"<|im_start|>{turn}{PADDING}" for turn in turns)
    with mock.patch.object(codec, "encode", wraps=codec.encode) as encode:
        cache.encode(text, False, salt)
    return sum(call.args[0].count(PADDING) for call in encode.call_args_list)


def test_only_what_is_new_to_a_key_is_tokenized(smollm_codec):
    cache = IdCache(smollm_codec)
    asked = [("12", "a"), ("123", "a"), ("123", "b"), ("123", NOT_CACHED), ("123", NOT_CACHED)]
    assert [tokenized(cache, smollm_codec, *one) for one in asked] == [2, 1, 3, 3, 3]


def test_the_least_recently_used_go_at_the_limit(smollm_codec):
    cache = IdCache(smollm_codec, max_bytes=30_000)
    for turn in "0123456789":
        tokenized(cache, smollm_codec, turn, "a")
    assert [tokenized(cache, smollm_codec, turn, "a") for turn in "90"] == [0, 1]
