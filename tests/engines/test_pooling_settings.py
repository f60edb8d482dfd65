"""Models as today's sentence-transformers saves them, which puts its settings in new places."""

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from tests.support.smollm import VOCABULARY

SIZES = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "initializer_range": 0.2,
}
TEXTS = ["A mill wheel", "The river runs past the mill, and on to the sea. " * 20]


def test_a_decoder_embeds_through_its_template_and_dense_layer(engine, launch, tokenizer, tmp_path):
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 64}
    config = transformers.Qwen3Config(
        vocab_size=VOCABULARY, max_position_embeddings=512, **SIZES, **heads
    )
    torch.manual_seed(0)
    transformers.Qwen3Model(config).save_pretrained(base := tmp_path / "base")
    tokenizer.save_pretrained(base)
    layers = [modules.Pooling(64, "lasttoken"), modules.Dense(64, 48)]
    model = SentenceTransformer(
        modules=[modules.Transformer(str(base), max_seq_length=128), *layers]
    )
    model.save(folder := str(tmp_path / "saved"), create_model_card=False)

    server = launch(folder, "--dtype", "float32", engine=engine).wait_until_ready()
    ids = server.http.post("/tokenize", json={"prompt": TEXTS[0]}).json()["tokens"]
    body = {"input": [*TEXTS, ids], "truncate_prompt_tokens": -1}
    data = server.http.post("/v1/embeddings", json=body).json()["data"]
    expected = np.array([model.encode(text) for text in (*TEXTS, TEXTS[0])])
    assert np.array([item["embedding"] for item in data]) == pytest.approx(expected, abs=1e-4)


def test_without_settings_a_decoder_gives_its_last_token_normalized(
    engine, launch, tokenizer, tmp_path
):
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 64}
    config = transformers.Qwen3Config(
        vocab_size=VOCABULARY, max_position_embeddings=512, **SIZES, **heads
    )
    (network := transformers.Qwen3Model(config)).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    server = launch(tmp_path, "--dtype", "float32", engine=engine).wait_until_ready()
    [item] = server.http.post("/v1/embeddings", json={"input": TEXTS[0]}).json()["data"]
    last = network(**tokenizer(TEXTS[0], return_tensors="pt")).last_hidden_state[0, -1]
    assert item["embedding"] == pytest.approx((last / last.norm()).tolist(), abs=1e-4)


def test_roberta_scores_with_its_activation_up_to_its_last_position(engine, launch, tmp_path):
    names = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "Ġ", *map(chr, range(33, 127))]
    tokenizer = transformers.RobertaTokenizer({name: i for i, name in enumerate(names)}, merges=[])
    shape = {"num_attention_heads": 1, "max_position_embeddings": 66, "type_vocab_size": 1}
    config = transformers.RobertaConfig(vocab_size=len(names), num_labels=1, **SIZES, **shape)
    torch.manual_seed(0)
    transformers.RobertaForSequenceClassification(config).save_pretrained(base := tmp_path / "base")
    tokenizer.save_pretrained(base)
    model = CrossEncoder(str(base), activation_fn=torch.nn.Identity())
    model.save(folder := str(tmp_path / "saved"), create_model_card=False)

    server = launch(folder, "--dtype", "float32", engine=engine).wait_until_ready()
    body = {"queries": "bees", "documents": TEXTS, "truncate_prompt_tokens": -1}
    data = server.http.post("/score", json=body).json()["data"]
    model.max_seq_length = 64
    expected = model.predict([("bees", text) for text in TEXTS])
    assert [item["score"] for item in data] == pytest.approx(expected, abs=1e-4)
