import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine_worker.processing.text.detokenizer import MAX_HELD_TOKENS, Detokenizer
from engine_worker.processing.text.fast_tokenizer import wrap_tokenizer
from tests.support.smollm import BYTE_F0, END, KIWI, VOCABULARY


@pytest.fixture(scope="module")
def codec(tokenizer):
    return wrap_tokenizer(tokenizer, VOCABULARY, frozenset({END}))


def pieces_of(decode, prompt, answer, *shortcut):
    detokenizer = Detokenizer(decode, prompt, *shortcut)
    return [*map(detokenizer.push, answer), detokenizer.flush()]


@given(st.lists(st.integers(0, 300) | st.integers(0, VOCABULARY + 99), max_size=40))
def test_any_ids_give_the_text_of_a_whole_decode(codec, ids):
    assert "".join(pieces_of(codec.decode, [KIWI], ids)) == codec.decode(ids)


IDS = st.lists(st.integers(0, 300) | st.integers(0, VOCABULARY + 99), min_size=1, max_size=20)


@given(IDS, IDS)
def test_looking_texts_up_changes_no_piece(codec, prompt, ids):
    assert codec.fixed_text(KIWI) == " kiwi"
    for decode in (codec.decode, codec.decode_with_special):
        assert pieces_of(decode, prompt, ids, codec.fixed_text) == pieces_of(decode, prompt, ids)


@given(st.text("aé雪🦉 \n"))
def test_no_piece_holds_part_of_a_character(codec, text):
    pieces = pieces_of(codec.decode, [KIWI], codec.encode(text, False))
    assert "".join(pieces) == text
    assert pieces[-1] == ""


def test_a_character_that_the_prompt_began(codec):
    first, *rest = codec.encode("🦉", False)
    assert "".join(pieces_of(codec.decode, [KIWI, first], rest)) == "🦉"


@pytest.mark.parametrize("token", [BYTE_F0, END])
def test_tokens_without_text_cost_a_bounded_amount(codec, token):
    lengths = []

    def decode(ids):
        lengths.append(len(ids))
        return codec.decode(ids)

    assert "".join(pieces_of(decode, [KIWI], [token] * 1000 + [KIWI])).endswith(" kiwi")
    assert max(lengths) <= 2 * MAX_HELD_TOKENS
