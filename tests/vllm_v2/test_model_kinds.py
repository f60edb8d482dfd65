"""An embedder, a reranker, a model that sees, and one with recurrent layers."""

import numpy as np
import pytest
from sentence_transformers import CrossEncoder, SentenceTransformer

from tests.support.asking import ask_whole
from tests.support.pictures import VISION_MODEL, data_url, png, showing
from tests.support.seamed_engines import SEAMED, SEAMED_VLLM
from tests.support.stateful import STATEFUL
from tests.support.tiny_model import greedy, write_tiny_model

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "How many people live in Berlin?"
TEXTS = ["Berlin is well known for its museums.", "Berlin has 3,520,031 inhabitants.", ""]


@pytest.fixture
def start(launch, vllm_v2):
    def start(model, *flags):
        flags = ["--dtype", "float32", "--max-num-seqs", "4", *flags]
        server = launch(model, *flags, engine=SEAMED_VLLM, vllm=vllm_v2).wait_until_ready()
        assert "V2 model runner" in server.log
        return server

    return start


def test_embeddings_are_those_of_sentence_transformers(start):
    data = start(EMBEDDER).http.post("/v1/embeddings", json={"input": TEXTS}).json()["data"]
    expected = SentenceTransformer(EMBEDDER, device="cpu").encode(TEXTS)
    assert np.array([item["embedding"] for item in data]) == pytest.approx(expected, abs=2e-5)


def test_scores_are_the_cross_encoders(start):
    reply = start(RERANKER).http.post("/v1/rerank", json={"query": QUERY, "documents": TEXTS})
    scores = {result["index"]: result["relevance_score"] for result in reply.json()["results"]}
    expected = CrossEncoder(RERANKER, device="cpu").predict([(QUERY, text) for text in TEXTS])
    assert scores == pytest.approx(dict(enumerate(expected)), abs=1e-3)


def test_an_answer_about_an_image_is_resumed(start):
    flags = ["--max-model-len", "512", "--mm-processor-kwargs", '{"do_image_splitting": false}']
    server = start(VISION_MODEL, *flags)
    for colour, seams in (("red", {}), ("blue", SEAMED)):
        answer = ask_whole(server, **showing(data_url(png(colour))), max_tokens=8, **seams)
        assert colour in answer.only.text.lower()


def test_a_hybrid_model_equals_transformers_and_is_resumed(start, tmp_path):
    mamba = {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 16, "mamba_chunk_size": 16}
    model = write_tiny_model(tmp_path, "falcon_h1", mamba_d_ssm=128, **mamba)
    server = start(tmp_path)
    answer = ask_whole(server, prompt="A mill", max_tokens=8, return_token_ids=True)
    assert answer.only.token_ids == greedy(model, list(b"A mill"), 8)
    for state in ("none", "seed"):
        options = {**STATEFUL[state], "max_tokens": 8, "return_token_ids": True}
        assert ask_whole(server, **options, **SEAMED) == ask_whole(server, **options)
