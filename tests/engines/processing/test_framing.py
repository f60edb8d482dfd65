import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from engine_worker.processing.text.fast_tokenizer import wrap_tokenizer


@pytest.fixture(scope="module")
def bert():
    tokenizer = AutoTokenizer.from_pretrained("cross-encoder/ms-marco-MiniLM-L6-v2")
    return tokenizer, wrap_tokenizer(tokenizer, len(tokenizer), frozenset())


_WORDS = st.lists(st.sampled_from(["mill", "race", "headrace", "雪", "[SEP]"]), min_size=1)


@given(
    st.lists(_WORDS.map(" ".join), min_size=1, max_size=2),
    st.integers(5, 30),
    st.sampled_from(["left", "right"]),
)
def test_truncation_is_the_tokenizers_own(bert, texts, length, side):
    tokenizer, codec = bert
    tokenizer.truncation_side = side
    expected = tokenizer(*texts, truncation=True, max_length=length)
    framed = codec.frame(texts, add_special_tokens=True).truncated(length, side)
    assert framed.ids == expected["input_ids"]
    assert framed.types == (expected["token_type_ids"] if len(texts) == 2 else [])


def test_case_is_folded_where_the_models_settings_ask(tokenizer):
    codec = wrap_tokenizer(tokenizer, len(tokenizer), frozenset())
    lower = codec.encode("mill race", False)
    assert codec.encode("Mill RACE", False) != lower
    codec.fold_case()
    assert codec.encode("Mill RACE", False) == lower
