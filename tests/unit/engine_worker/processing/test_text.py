import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from engine_worker.processing.text.detokenizer import Detokenizer
from engine_worker.processing.text.fast_tokenizer import wrap_tokenizer
from shared.sampling import Sampling
from shared.stops import StopChecker
from tests.support.smollm import END, VOCABULARY


@pytest.fixture(scope="module")
def codec(tokenizer):
    return wrap_tokenizer(tokenizer, VOCABULARY, frozenset({END}))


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


def test_no_text_is_fixed_where_spacing_depends_on_neighbours(sentencepiece):
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=sentencepiece)
    assert wrap_tokenizer(wrapped, 259, frozenset()).fixed_text(257) == ""


WORDS = st.lists(st.sampled_from([[256], [257], [258], list("雪".encode()), list("🦉".encode())]))


@given(WORDS.filter(bool), WORDS)
def test_spaces_and_bytes_after_a_prompt(sentencepiece, prompt_words, answer_words):
    prompt, answer = ([t for word in words for t in word] for words in (prompt_words, answer_words))
    text = "".join(pieces_of(sentencepiece.decode, prompt, answer))
    assert sentencepiece.decode(prompt) + text == sentencepiece.decode(prompt + answer)


def test_a_tokenizer_written_in_python():
    codec = wrap_tokenizer(transformers.ByT5Tokenizer(), 384, frozenset({1}))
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
    matcher, sent = StopChecker(Sampling(stop=stops), 99), ""
    for piece in pieces:
        matcher.check_token(None)
        sent += matcher.check_text(piece)
        if matcher.finish:
            break
    assert sent + matcher.flush() == expected


def test_only_a_possible_stop_is_held_back():
    matcher = StopChecker(Sampling(stop=["\n\nUser:"]), 99)
    matcher.check_token(None)
    assert [matcher.check_text(piece) for piece in ("Hi", ".\n", "\nUs", "ing")] == [
        "Hi",
        ".",
        "",
        "\n\nUsing",
    ]
