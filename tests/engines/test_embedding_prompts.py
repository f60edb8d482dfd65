"""Embedders that have prompts, or that have no settings at all."""

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from tests.support.server import Server, wait_for

SIZES = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "initializer_range": 0.2,
}
PROMPTS = {"query": "Question: ", "document": "Passage: ", "topic": "The topic of this is: "}
TEXTS = ["A mill wheel", "The river runs past the mill."]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("embedders")
    tokenizer = transformers.AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    torch.manual_seed(0)
    config = transformers.BertConfig(num_attention_heads=1, **SIZES)
    transformers.BertModel(config).save_pretrained(root / "bare")
    tokenizer.save_pretrained(root / "bare")
    for name, include_prompt, default in (("prompted", True, "topic"), ("instructed", False, None)):
        pooling = modules.Pooling(64, "mean", include_prompt=include_prompt)
        layers = [modules.Transformer(str(root / "bare")), pooling]
        model = SentenceTransformer(modules=layers, prompts=PROMPTS, default_prompt_name=default)
        model.save(str(root / name), create_model_card=False)
    return root


@pytest.fixture(scope="module")
def embedders(engine, folders):
    names = ("prompted", "bare", "instructed")
    entries = [f'[[models]]\nmodel = "{folders / n}"\nserved-model-name = "{n}"' for n in names]
    (config := folders / "models.toml").write_text("\n".join(entries))
    with Server("--config", config, "--dtype", "float32", engine=engine) as server:
        server.wait_until_ready()
        wait_for(lambda: server.replicas == [("ready", 0)] * 3, 300)
        yield server


def embed(server, model, **options):
    reply = server.http.post("/v1/embeddings", json={"model": model, "input": TEXTS, **options})
    assert reply.status_code == 200, reply.text
    return np.array([item["embedding"] for item in reply.json()["data"]])


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({}, None),
        ({"prompt_name": "query"}, "query"),
        ({"input_type": "query"}, "query"),
        ({"input_type": "document"}, "document"),
    ],
)
def test_prompts_are_those_of_sentence_transformers(embedders, folders, options, name):
    expected = SentenceTransformer(str(folders / "prompted")).encode(TEXTS, prompt_name=name)
    assert embed(embedders, "prompted", **options) == pytest.approx(expected, abs=1e-4)


def test_a_search_gives_each_side_its_prompt(embedders, folders):
    model = SentenceTransformer(str(folders / "prompted"))
    expected = model.similarity(model.encode_query("mills"), model.encode_document(TEXTS))[0]
    data = embedders.http.post("/score", json={"queries": "mills", "documents": TEXTS}).json()[
        "data"
    ]
    assert [item["score"] for item in data] == pytest.approx(expected.tolist(), abs=1e-4)


def test_a_prompt_that_the_model_lacks_is_refused(embedders):
    reply = embedders.http.post("/v1/embeddings", json={"input": "a", "prompt_name": "poem"})
    assert (reply.status_code, "'topic'" in reply.json()["error"]["message"]) == (400, True)


def test_a_prompt_is_left_out_of_the_pooling_or_refused(embedders, folders, engine):
    if engine == "vllm":
        body = {"model": "instructed", "input": "a", "prompt_name": "topic"}
        reply = embedders.http.post("/v1/embeddings", json=body)
        assert "include_prompt" in reply.json()["error"]["message"]
    else:
        expected = SentenceTransformer(str(folders / "instructed")).encode(
            TEXTS, prompt_name="topic"
        )
        assert embed(embedders, "instructed", prompt_name="topic") == pytest.approx(
            expected, abs=1e-4
        )


def test_without_settings_an_encoder_gives_its_first_token_normalized(embedders, folders):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folders / "bare")
    inputs = tokenizer(TEXTS, padding=True, return_tensors="pt")
    states = transformers.AutoModel.from_pretrained(folders / "bare")(**inputs).last_hidden_state
    expected = torch.nn.functional.normalize(states[:, 0]).detach().numpy()
    assert embed(embedders, "bare") == pytest.approx(expected, abs=1e-4)
