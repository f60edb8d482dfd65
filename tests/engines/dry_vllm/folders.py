"""Writes each family's folder: a config and a tokenizer, with no weights."""

import json
import shutil
from pathlib import Path

import mistral_common
import openai_harmony
import transformers
from huggingface_hub import hf_hub_download
from mistral_common.tokens.tokenizers.tekken import Tekkenizer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from tests.support.smollm import MODEL

MISTRAL_DATA = Path(mistral_common.__file__).parent / "data"
SIZES = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "max_position_embeddings": 4096,
}


def write_folder(family, folder):
    if family.name == "gpt-oss":
        size = write_harmony_tokenizer(folder)
        config = transformers.GptOssConfig(vocab_size=size, eos_token_id=[200002, 200012], **SIZES)
        config.architectures = ["GptOssForCausalLM"]
    else:
        write = _write_marked_tokenizer if family.template else write_mistral_tokenizer
        size, end = write(family, folder)
        config = transformers.Qwen3Config(vocab_size=size, eos_token_id=end, **SIZES)
        config.architectures = ["Qwen3ForCausalLM"]  # vLLM takes long to inspect each new class
    config.save_pretrained(folder)


def _write_marked_tokenizer(family, folder):
    saved = json.loads(Path(hf_hub_download(MODEL, "tokenizer.json")).read_text())
    model = saved["model"]  # its commonest pieces are enough, and load much sooner
    pieces = model["vocab"] = {piece: id for piece, id in model["vocab"].items() if id < 4096}
    model["merges"] = [
        pair for pair in model["merges"] if {*pair.split(), pair.replace(" ", "")} <= pieces.keys()
    ]
    backend = Tokenizer.from_str(json.dumps(saved))
    backend.add_special_tokens(["<bos>", family.end, *family.special.split()])
    backend.add_tokens(family.added.split())
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<bos>", eos_token=family.end
    )
    template = Path(__file__).parent / "templates" / f"{family.template}.jinja"
    tokenizer.chat_template = template.read_text()
    tokenizer.save_pretrained(folder)
    return len(tokenizer), tokenizer.eos_token_id


def write_mistral_tokenizer(family, folder):
    if family.name == "mistral-sentencepiece":
        source = MISTRAL_DATA / "mistral_instruct_tokenizer_240323.model.v3"
        shutil.copy(source, folder / "tokenizer.model.v3")
        return 32768, 2
    tekken = json.loads((MISTRAL_DATA / "tekken_240718.json").read_text())
    if family.name == "magistral":  # a later version of the format, on part of the same vocabulary
        names = [token["token_str"] for token in Tekkenizer.DEPRECATED_SPECIAL_TOKENS]
        names += ["[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"]
        tekken["special_tokens"] = [
            {"rank": rank, "token_str": name, "is_control": True} for rank, name in enumerate(names)
        ]
        tekken["config"] |= {"version": "v13", "default_vocab_size": 16384}
    (folder / "tekken.json").write_text(json.dumps(tekken))
    return tekken["config"]["default_vocab_size"], 2


def write_harmony_tokenizer(folder):
    """It has the real ids, but no merges, as prompts are made by Harmony's own library."""
    encoding = openai_harmony.load_harmony_encoding("HarmonyGptOss")
    letters, first_special, size = bytes_to_unicode(), 199_998, 200_013
    pieces = (encoding._inner.decode_bytes([token]) for token in range(first_special))
    vocabulary = {"".join(map(letters.get, piece)): token for token, piece in enumerate(pieces)}
    backend = Tokenizer(models.BPE(vocabulary, [], ignore_merges=True))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([encoding.decode([token]) for token in range(first_special, size)])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|return|>"
    )
    tokenizer.save_pretrained(folder)
    return size
