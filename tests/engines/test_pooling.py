"""Embeddings, scores and classes on both engines, against sentence-transformers' own."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import AutoTokenizer, BertConfig, BertForSequenceClassification

from tests.support.batches import Batches
from tests.support.server import Server, wait_for
from tests.support.usage import used

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
LABELS = ["sun", "rain", "snow"]
QUERY = "How many people live in Berlin?"
TEXTS = [
    "Berlin is well known for its museums.",
    "Berlin has a population of 3,520,031 registered inhabitants in an area of 891.82 km².",
    "  Ünïcödé, 雪 and 🦉\r\n",
    "",
    "The mill wheel turns. " * 40,
]
LONG = "The river runs past the mill, and on to the sea. " * 80
SCORE_TEMPLATE = "{{ instruction }} {{ messages[0].content }} [SEP] {{ messages[1].content }}"


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    config = BertConfig(
        **sizes, num_attention_heads=1, id2label=dict(enumerate(LABELS)), initializer_range=0.5
    )
    torch.manual_seed(0)
    (network := BertForSequenceClassification(config).eval()).save_pretrained(folder)
    (tokenizer := AutoTokenizer.from_pretrained(EMBEDDER)).save_pretrained(folder)
    return folder, lambda text: network(**tokenizer(text, return_tensors="pt")).logits[0].detach()


@pytest.fixture(scope="module")
def pooling(engine, on_locked_vllm, classifier, tmp_path_factory):
    """On the locked vLLM. test_pooling_settings.py has the oldest."""
    config = tmp_path_factory.mktemp("config") / "models.toml"
    config.write_text(f"""
        dtype = "float32"
        max-num-seqs = 16
        [[models]]
        model = "{EMBEDDER}"
        chat-template = "chatml"
        [[models]]
        model = "{RERANKER}"
        [[models]]
        model = "{classifier[0]}"
        served-model-name = "weather"
    """)
    with Server("--config", str(config), **on_locked_vllm) as server:
        server.wait_until_ready()
        wait_for(lambda: server.replicas == [("ready", 0)] * 3, 300)
        assert server.log.count("V2 model runner") == (3 if engine == "vllm" else 0)
        yield server


@pytest.fixture(scope="module")
def embedder():
    return SentenceTransformer(EMBEDDER, device="cpu")


@pytest.fixture(scope="module")
def cross_encoder():
    return CrossEncoder(RERANKER, device="cpu")


def post(server, path, **body):
    response = server.http.post(path, json=body)
    assert response.status_code == 200, response.text
    return json.loads(response.content, parse_constant=pytest.fail)


def embed(server, **body):
    data = post(server, "/v1/embeddings", **body)["data"]
    assert [item["index"] for item in data] == list(range(len(data)))
    return np.array([item["embedding"] for item in data])


def scores(server, **body):
    return [item["score"] for item in post(server, "/score", **body)["data"]]


def same(expected, tolerance=2e-5):
    return pytest.approx(np.asarray(expected), abs=tolerance)


def test_embeddings_are_those_of_sentence_transformers(pooling, embedder):
    with openai.OpenAI(base_url=f"{pooling.url}/v1", api_key="none") as client:
        reply = client.embeddings.create(model=EMBEDDER, input=TEXTS)
    ours, theirs = np.array([item.embedding for item in reply.data]), embedder.encode(TEXTS)
    assert (ours * theirs).sum(axis=1).min() > 0.9999
    assert ours == same(theirs)
    tokens = sum(len(embedder.tokenizer.encode(text)) for text in TEXTS)
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (tokens, tokens)


def test_every_form_of_input_and_output_gives_the_same_vectors(pooling):
    vectors = embed(pooling, input=TEXTS[:2])
    ids = [post(pooling, "/tokenize", prompt=text)["tokens"] for text in TEXTS[:2]]
    assert embed(pooling, input=ids) == same(vectors)
    assert embed(pooling, input=ids[1]) == same(vectors[1:])
    for options in ({"encoding_format": None}, {"encoding_format": "float", "dimensions": 384}):
        assert embed(pooling, input=TEXTS[0], **options) == same(vectors[:1])
    [packed] = embed(pooling, input=TEXTS[0], encoding_format="base64")
    assert np.frombuffer(base64.b64decode(packed), "<f4") == same(vectors[0])


def test_a_chat_is_embedded_as_its_template_writes_it(pooling):
    chat = [{"role": "user", "content": "Hello"}]
    ids = post(pooling, "/tokenize", messages=chat, add_generation_prompt=False)["tokens"]
    vectors = embed(pooling, input=ids, add_special_tokens=False)
    assert embed(pooling, messages=chat) == same(vectors)
    assert embed(pooling, input=[chat, chat]) == same([vectors[0]] * 2)


def test_a_shorter_embedding_is_normalized_again(pooling, embedder):
    expected = embedder.encode(TEXTS[:2], truncate_dim=64, normalize_embeddings=True)
    assert embed(pooling, input=TEXTS[:2], dimensions=64) == same(expected)
    [raw] = embed(pooling, input=TEXTS[0], use_activation=False)
    assert np.linalg.norm(raw) > 2
    assert raw / np.linalg.norm(raw) == same(embedder.encode(TEXTS[0]))


def test_truncation_keeps_the_special_tokens_and_may_fill_the_context(pooling, embedder):
    reply = post(pooling, "/v1/embeddings", input=LONG, truncate_prompt_tokens=-1)
    assert reply["usage"]["prompt_tokens"] == 256
    assert reply["data"][0]["embedding"] == same(embedder.encode(LONG))
    ids = post(pooling, "/tokenize", prompt="one two three four")["tokens"]
    for text in ("one two three four", ids):
        for side, kept in ((None, "one two"), ("left", "three four")):
            cut = embed(pooling, input=text, truncate_prompt_tokens=4, truncation_side=side)
            assert cut == same(embedder.encode([kept]))


def test_requests_that_share_steps_get_their_own_vectors(pooling, embedder):
    texts = [f"{number} " * (1 + number % 23) for number in range(96)]
    with ThreadPoolExecutor(24) as clients:
        vectors = list(clients.map(lambda text: embed(pooling, input=text)[0], texts))
    assert np.array(vectors) == same(embedder.encode(texts))


@pytest.mark.parametrize("path", ["/rerank", "/v1/rerank", "/v2/rerank"])
def test_a_ranking_is_the_cross_encoders(pooling, cross_encoder, path):
    reply = post(pooling, path, model=RERANKER, query=QUERY, documents=TEXTS, top_n=4)
    expected = cross_encoder.rank(QUERY, TEXTS, top_k=4)
    assert [(r["index"], r["document"]["text"]) for r in reply["results"]] == [
        (entry["corpus_id"], TEXTS[entry["corpus_id"]]) for entry in expected
    ]
    assert [r["relevance_score"] for r in reply["results"]] == same(
        [entry["score"] for entry in expected], 1e-3
    )


def test_pairs_are_scored_under_each_of_vllms_names(pooling, cross_encoder):
    queries = [QUERY, "What is Berlin known for?"]
    expected = cross_encoder.predict(list(zip(queries, TEXTS[:2], strict=True)))
    for first, second in [("text_1", "text_2"), ("data_1", "data_2"), ("queries", "items")]:
        data = post(pooling, "/v1/score", model=RERANKER, **{first: queries, second: TEXTS[:2]})
        assert [item["score"] for item in data["data"]] == same(expected, 1e-3)


@pytest.mark.parametrize("query", [QUERY, LONG[:2000]], ids=["short", "long"])
def test_a_long_pair_is_cut_as_the_cross_encoder_cuts_it(pooling, cross_encoder, query):
    ours = scores(pooling, model=RERANKER, queries=query, documents=LONG, truncate_prompt_tokens=-1)
    assert ours == same(cross_encoder.predict([(query, LONG)]), 1e-3)


@pytest.mark.parametrize("model", [EMBEDDER, RERANKER])
def test_each_side_can_have_its_own_limit(pooling, model):
    limits = {"max_tokens_per_query": 2, "max_tokens_per_doc": 3}
    cut = scores(pooling, model=model, queries=QUERY, documents=LONG, **limits)
    assert cut == same(scores(pooling, model=model, queries="How many", documents="The river runs"))


def test_an_embedder_scores_by_cosine(pooling, embedder):
    documents = [{"text": text} for text in TEXTS]
    body = {"query": QUERY, "documents": documents, "return_documents": False}
    reply = post(pooling, "/rerank", model=EMBEDDER, **body)
    cosines = embedder.encode(TEXTS) @ embedder.encode(QUERY)
    assert reply["results"] == [
        {"index": index, "relevance_score": pytest.approx(cosines[index], abs=1e-5)}
        for index in np.argsort(-cosines)
    ]


def test_classes_are_those_of_transformers(pooling, classifier):
    logits = torch.stack([classifier[1](text) for text in TEXTS])
    reply = post(pooling, "/classify", model="weather", input=TEXTS)
    assert np.array([item["probs"] for item in reply["data"]]) == same(logits.softmax(1), 1e-3)
    assert [item["label"] for item in reply["data"]] == [LABELS[i] for i in logits.argmax(1)]
    [raw] = post(pooling, "/classify", model="weather", input=TEXTS[0], use_activation=False)[
        "data"
    ]
    assert (raw["probs"], raw["num_classes"]) == (same(logits[0], 1e-3), 3)


@pytest.mark.parametrize(
    ("path", "body", "field", "cause"),
    [
        ("/v1/embeddings", {"input": "a", "dimensions": 0}, "dimensions", "1 to 384"),
        ("/v1/embeddings", {"input": "a", "dimensions": 385}, "dimensions", "1 to 384"),
        ("/v1/embeddings", {"input": ["a", LONG]}, "input", "truncate_prompt_tokens"),
        ("/v1/embeddings", {"input": []}, "input", "length"),
        ("/v1/embeddings", {"input": [[]]}, "input", "no tokens"),
        ("/v1/embeddings", {"input": [101, 30522, 102]}, "input", "30521"),
        ("/v1/embeddings", {"input": [1, "a"]}, "input", "mixes"),
        ("/v1/embeddings", {"input": ["a"] * 2049}, "input", "2048"),
        ("/v1/embeddings", {}, "input", "missing"),
        ("/v1/embeddings", {"input": "a", "encoding_format": "hex"}, "encoding_format", "hex"),
        ("/v1/embeddings", {"input": "a", "embed_dtype": "int4"}, "embed_dtype", "int4"),
        (
            "/v1/embeddings",
            {"input": "a b", "truncate_prompt_tokens": 2},
            "truncate_prompt_tokens",
            "special tokens",
        ),
        ("/v1/embeddings", {"model": RERANKER, "input": "a"}, "model", "/rerank"),
        ("/v1/completions", {"prompt": "a"}, "model", "/v1/embeddings"),
        ("/v1/chat/completions", {"model": "weather", "messages": []}, "model", "/classify"),
        ("/classify", {"model": EMBEDDER, "input": "a"}, "model", "/v1/embeddings"),
        ("/score", {"model": "weather", "queries": "a", "documents": "b"}, "model", "/classify"),
        ("/score", {"queries": ["a", "b"], "documents": ["c"] * 3}, "queries", "as many"),
        ("/rerank", {"query": "a", "documents": []}, "documents", "length"),
        ("/rerank", {"model": RERANKER, "query": "a", "documents": [LONG]}, "documents", "512"),
        (
            "/rerank",
            {"query": "a", "documents": "b", "instruction": "c"},
            "instruction",
            "template",
        ),
    ],
)
def test_refusals_name_the_field(pooling, path, body, field, cause):
    response = pooling.http.post(path, json=body)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, field)
    assert field in error["message"]
    assert cause in error["message"]


def test_a_model_that_generates_says_what_it_serves(echo):
    error = echo.http.post("/v1/embeddings", json={"input": "a"}).json()["error"]
    assert error["code"] == "unsupported_option"
    assert "/v1/chat/completions" in error["message"]


def test_embeddings_and_scores_are_in_the_ledger(pooling):
    before = used(pooling, kind="embeddings")
    replies = [
        post(pooling, "/v1/embeddings", input=["one", "two words"]),
        post(pooling, "/rerank", query="bees", documents=["milk", "honey"]),
    ]
    tokens = sum(reply["usage"]["total_tokens"] for reply in replies)
    assert used(pooling, kind="embeddings")[:2] == (before[0] + 2, before[1] + tokens)
    assert used(pooling) == (0, 0, 0, 0)


def test_a_batch_can_embed_and_rank(pooling, embedder):
    rows = [
        {"custom_id": "e", "url": "/v1/embeddings", "body": {"model": EMBEDDER, "input": TEXTS}},
        {
            "custom_id": "r",
            "url": "/rerank",
            "body": {"model": RERANKER, "query": QUERY, "documents": TEXTS},
        },
    ]
    with openai.OpenAI(base_url=f"{pooling.url}/v1", api_key="none") as client:
        file = client.files.create(file="\n".join(map(json.dumps, rows)).encode(), purpose="batch")
        batch = client.batches.create(
            input_file_id=file.id, endpoint="/v1/embeddings", completion_window="24h"
        )
        wait_for(lambda: client.batches.retrieve(batch.id).status == "completed")
        lines = client.files.content(client.batches.retrieve(batch.id).output_file_id).text
    bodies = {r["custom_id"]: r["response"]["body"] for r in map(json.loads, lines.splitlines())}
    assert np.array([item["embedding"] for item in bodies["e"]["data"]]) == same(
        embedder.encode(TEXTS)
    )
    assert bodies["r"]["results"][0]["index"] == 1


def test_a_template_frames_a_pair_and_no_input_is_lost_with_a_worker(engine, launch):
    flags = ["--dtype", "float32", "--chat-template", SCORE_TEMPLATE]
    server = launch(RERANKER, *flags, engine=engine).wait_until_ready()
    documents = [f"{number} " * 100 for number in range(64)]
    with ThreadPoolExecutor() as clients:
        reply = clients.submit(scores, server, queries=QUERY, documents=documents, instruction="Go")
        wait_for(lambda: server.http.get("/status").json()["models"][0]["interactive"]["started"])
        if is_killed := engine == "portable":  # an input is sent again whole, on any engine
            server.worker.kill()
        resumed = reply.result()
    assert server.replicas == [("ready", int(is_killed))]
    texts = [f"Go {QUERY} [SEP] {document}" for document in documents[::21]]
    expected = [item["probs"][0] for item in post(server, "/classify", input=texts)["data"]]
    assert resumed[::21] == same(expected, 1e-3)


def test_another_tokenizers_ids_are_refused_with_advice(pooling, embedder):
    def post(ids, **options):
        return pooling.http.post("/v1/embeddings", json={"input": [ids], **options})

    for tiktokens in ([9906, 1917], [9906, 99_000]):
        assert "check_embedding_ctx_length=False" in post(tiktokens).json()["error"]["message"]
    bare = embedder.tokenizer.encode(QUERY, add_special_tokens=False)
    vector = post(bare, add_special_tokens=True).json()["data"][0]["embedding"]
    assert vector == pytest.approx(embedder.encode(QUERY), abs=2e-5)
    assert post(bare, add_special_tokens=False).json()["usage"]["prompt_tokens"] == len(bare)


def test_a_request_or_a_row_without_a_model_gets_the_one_made_for_its_route(pooling):
    ranking = {"query": QUERY, "documents": TEXTS[:2]}
    assert pooling.http.post("/v1/rerank", json=ranking).json()["model"] == RERANKER
    bodies = {"/v1/embeddings": {"input": "a"}, "/v1/rerank": ranking}
    batches = Batches(pooling)
    batch = batches.run([{"custom_id": url, "url": url, "body": bodies[url]} for url in bodies])
    models = {
        r["custom_id"]: r["response"]["body"]["model"] for r in batches.lines(batch.output_file_id)
    }
    assert models == {"/v1/embeddings": EMBEDDER, "/v1/rerank": RERANKER}


@pytest.mark.parametrize(
    ("path", "body", "name"),
    [
        ("/v1/embeddings", {"input": ["a"] * 40 + [LONG]}, "input[40]"),
        ("/rerank", {"model": RERANKER, "query": "a", "documents": ["a", LONG]}, "documents[1]"),
        ("/rerank", {"model": EMBEDDER, "query": "a", "documents": ["a", LONG]}, "documents[1]"),
    ],
)
def test_the_input_that_is_too_long_is_named(pooling, path, body, name):
    assert f"`{name}`" in pooling.http.post(path, json=body).json()["error"]["message"]


@pytest.mark.parametrize("order", ["little", "big"])
@pytest.mark.parametrize("kind", ["float32", "float16", "bfloat16", "fp8_e4m3", "fp8_e5m2"])
def test_other_number_types_are_torchs(pooling, kind, order):
    def post(**options):
        return pooling.http.post(
            "/v1/embeddings", json={"input": QUERY, "normalize": False, **options}
        )

    dtype = getattr(torch, {"fp8_e4m3": "float8_e4m3fn", "fp8_e5m2": "float8_e5m2"}.get(kind, kind))
    numbers = torch.tensor(post().json()["data"][0]["embedding"]).to(dtype)
    codes = numbers.view(torch.uint8).numpy().view(f"<u{dtype.itemsize}")
    expected = (codes.byteswap() if order == "big" else codes).tobytes()
    form = {"embed_dtype": kind, "endianness": order}
    encoded = post(encoding_format="base64", **form).json()["data"][0]["embedding"]
    raw = post(encoding_format="bytes", **form)
    assert base64.b64decode(encoded) == raw.content == expected
    [place] = json.loads(raw.headers["metadata"])["data"]
    assert place == {"index": 0, "start": 0, "end": len(expected), "shape": [384], **form}
