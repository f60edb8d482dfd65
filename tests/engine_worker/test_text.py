import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from engine_worker.text.detokenizer import MAX_HELD_TOKENS, Detokenizer
from engine_worker.text.rust_codec import codec_for
from engine_worker.text.stops import StopMatcher
from tests.support.smollm import BYTE_F0, END, KIWI, VOCABULARY


@pytest.fixture(scope="module")
def codec(tokenizer):
    return codec_for(tokenizer, VOCABULARY, frozenset({END}))


@pytest.fixture(scope="module")
def sentencepiece():
    """Decodes as Llama 2's does: the first space is dropped, and rare characters are bytes."""
    pieces = [f"<0x{byte:02X}>" for byte in range(256)] + ["▁", "▁a", "b"]
    tokenizer = Tokenizer(models.BPE(dict(zip(pieces, range(259), strict=True)), []))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return tokenizer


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
    for decode in (codec.decode, codec.spell):
        assert pieces_of(decode, prompt, ids, codec.fixed_text) == pieces_of(decode, prompt, ids)


def test_no_text_is_fixed_where_spacing_depends_on_neighbours(sentencepiece):
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=sentencepiece)
    assert codec_for(wrapped, 259, frozenset()).fixed_text(257) == ""


@given(st.text("aé雪🦉 \n"))
def test_no_piece_holds_part_of_a_character(codec, text):
    pieces = pieces_of(codec.decode, [KIWI], codec.encode(text, False))
    assert "".join(pieces) == text
    assert pieces[-1] == ""


WORDS = st.lists(st.sampled_from([[256], [257], [258], list("雪".encode()), list("🦉".encode())]))


@given(WORDS.filter(bool), WORDS)
def test_spaces_and_bytes_after_a_prompt(sentencepiece, prompt_words, answer_words):
    prompt, answer = ([t for word in words for t in word] for words in (prompt_words, answer_words))
    text = "".join(pieces_of(sentencepiece.decode, prompt, answer))
    assert sentencepiece.decode(prompt) + text == sentencepiece.decode(prompt + answer)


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


def test_a_tokenizer_written_in_python():
    codec = codec_for(transformers.ByT5Tokenizer(), 384, frozenset({1}))
    assert "".join(pieces_of(codec.decode, [70], [*codec.encode("né", True), 99_999])) == "né"


@given(
    st.lists(st.text("abc", max_size=4)),
    st.lists(st.text("abc", min_size=1, max_size=4), min_size=1, max_size=3),
)
def test_stops_do_not_depend_on_how_the_text_is_cut(pieces, stops):
    text = "".join(pieces)
    expected = text
    for end in range(len(text) + 1):
        if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            expected = text[: end - max(lengths)]
            break
    matcher, sent = StopMatcher(stops), ""
    for piece in pieces:
        sent += matcher.push(piece)
        if matcher.matched:
            break
    assert sent + matcher.flush() == expected


def test_only_a_possible_stop_is_held_back():
    matcher = StopMatcher(["\n\nUser:"])
    assert [matcher.push(piece) for piece in ("Hi", ".\n", "\nUs", "ing")] == [
        "Hi",
        ".",
        "",
        "\n\nUsing",
    ]
