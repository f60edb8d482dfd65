"""The tokenizer in use gives the ids of the model's own tokenizer.json."""

import itertools
import json
import random
import shutil
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import AutoTokenizer

from engine_worker.processing.text.fast_tokenizer import wrap_tokenizer
from tests.support.pictures import VISION_MODEL
from tests.support.smollm import MODEL

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
WORDS = [
    *("def f(x):", "return", "x[0]", "</div>", "//", "->", "camelCase", "HTTPServer", "a_b", "I"),
    *("1", "23", "4567", "3.14", "1,000", "½", "٣٤", "１２", "'s", "'S", "'LL", "'ſ", "'ſ'S", "’"),  # noqa: RUF001
    *(
        " ",
        " ",
        "  ",
        "    ",
        "\t",
        "\n",
        "\n\n",
        "\r\n",
        "\u00a0",
        "\u2028",
        "\u3000",
        "\x00",
        "\x14",
    ),
    *("雪が降る", "中文", "한국어", "Привет", "مرحبا", "नमस्ते", "ไทย", "Café", "e\u0301", "İ", "ǅ"),
    *("😀", "👩\u200d🔬", "\ufb01", "\ufeff", "<|im_end|>", "[SEP]"),
]
CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
LEAD, SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
PATTERNS = {
    "o200k": rf"{LEAD}{UPPER}*{LOWER}+{CONTRACTION}?|{LEAD}{UPPER}+{LOWER}*{CONTRACTION}?"
    rf"|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}",
    "cl100k": rf"{CONTRACTION}|{LEAD}\p{{L}}+|\p{{N}}{{1,3}}"
    rf"| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{SPACES}",
}


def texts():
    chance = random.Random(0)
    short = ["".join(chance.choices(WORDS, k=chance.randint(0, 12))) for _ in range(2000)]
    return [*short, "".join(short), "".join(text for text in short if "ſ" not in text)]  # noqa: RUF001


def in_use(source):
    tokenizer = AutoTokenizer.from_pretrained(source)
    return wrap_tokenizer(tokenizer, len(tokenizer), frozenset({0}))


def assert_same_ids(codec, own):
    own.no_padding(), own.no_truncation()
    for text, framed in itertools.product(texts(), (False, True)):
        assert codec.encode(text, framed) == own.encode(text, add_special_tokens=framed).ids, text


def saved(folder, backend, **config):
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return str(folder)


def llama_like():
    """In the older form, which marks the spaces in its normalizer."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "I", "▁I"]
    vocabulary = {piece: id for id, piece in enumerate(pieces)}
    backend = Tokenizer(models.BPE(vocabulary, [("▁", "I")], byte_fallback=True))
    steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    backend.normalizer = normalizers.Sequence(steps)
    backend.add_special_tokens(pieces[:3])
    return backend


@pytest.mark.parametrize("model", [MODEL, VISION_MODEL, EMBEDDER, "distilbert/distilgpt2"])
def test_published_models(model):
    assert_same_ids(in_use(model), Tokenizer.from_file(hf_hub_download(model, "tokenizer.json")))


@pytest.mark.parametrize("pattern", PATTERNS)
def test_patterns_under_a_class_that_has_another(pattern, tmp_path):
    """Any two bytes merge, so a split in another place gives other ids."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    random.Random(0).shuffle(pairs := list(itertools.product(letters, letters)))
    vocabulary = {piece: id for id, piece in enumerate([*letters, *map("".join, pairs)])}
    backend = Tokenizer(models.BPE(vocabulary, pairs))
    split = pre_tokenizers.Split(Regex(PATTERNS[pattern]), "isolated")
    steps = [split, pre_tokenizers.ByteLevel(False, use_regex=False)]
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    codec = in_use(saved(tmp_path, backend, tokenizer_class="GPT2Tokenizer"))
    assert codec._quick, "fastokens is what this holds to the file"
    assert_same_ids(codec, backend)


def test_sentencepiece(tmp_path):
    folder = saved(tmp_path, backend := llama_like(), tokenizer_class="LlamaTokenizer")
    assert_same_ids(in_use(folder), backend)


@pytest.mark.parametrize(
    ("model", "config", "names"),
    [
        (EMBEDDER, {"do_lower_case": False}, ["[UNK]"]),
        ("distilbert/distilgpt2", {"add_prefix_space": True}, ["ĠI"]),
        (MODEL, {"extra_special_tokens": ["I"]}, ["I"]),
        (None, {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False}, ["I"]),
    ],
)
def test_what_the_config_overrides_is_kept(model, config, names, tmp_path):
    if model:
        source = Path(hf_hub_download(model, "tokenizer.json")).parent
        shutil.copy(source / "config.json", tmp_path)
        config = json.loads((source / "tokenizer_config.json").read_text()) | config
    backend = Tokenizer.from_file(str(source / "tokenizer.json")) if model else llama_like()
    codec = in_use(saved(tmp_path, backend, **config))
    assert codec.names(codec.encode("I", False)) == names
    assert ("I" in codec.special_tokens) == ("extra_special_tokens" in config and model == MODEL)
