"""`prompt_embeds`, on a tiny random speech model whose class is registered at the start."""

import json

import pytest
import torch
import transformers

from tests.support.seamed_engines import SEAMED, SEAMED_VLLM
from tests.support.server import ROOT, Server
from tests.support.smollm import END, MODEL

WIDTH = 64
MARKER = 49152  # the first of the added tokens
PROMPT = [11977, MARKER, 3187]
FLAGS = ["--dtype", "float32", "--max-model-len", "1024"]


@pytest.fixture(scope="module")
def speech(tmp_path_factory):
    folder = tmp_path_factory.mktemp("speech")
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokenizer.add_tokens(["<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>"], special_tokens=True)
    ears = {"d_model": 64, "encoder_layers": 1, "encoder_attention_heads": 1, "encoder_ffn_dim": 64}
    text = transformers.Qwen2Config(
        vocab_size=len(tokenizer),
        hidden_size=WIDTH,
        intermediate_size=128,
        num_hidden_layers=1,
        num_attention_heads=1,
        num_key_value_heads=1,
        initializer_range=0.3,
        eos_token_id=END,
    )
    config = transformers.Qwen2AudioConfig(
        audio_config=ears, text_config=text, audio_token_index=MARKER
    )
    torch.manual_seed(0)
    (model := transformers.Qwen2AudioForConditionalGeneration(config).eval()).save_pretrained(
        folder
    )
    extractor = transformers.WhisperFeatureExtractor(feature_size=128)
    transformers.Qwen2AudioProcessor(extractor, tokenizer).save_pretrained(folder)
    saved = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(saved | {"architectures": ["TinySpeech"]}))
    return str(folder), model


@pytest.fixture(scope="module")
def listener(cpu_vllm, speech):
    overrides = json.dumps({"TinySpeech": "tests.support.speech_model:TinySpeech"})
    flags = [*FLAGS, "--enable-mm-embeds", "--model-class-overrides", overrides]
    with Server(speech[0], *flags, engine=SEAMED_VLLM) as server:
        yield server.wait_until_ready()


def sound(seed, frames=200):
    return torch.randn(frames, WIDTH, generator=torch.Generator().manual_seed(seed))


def generate(server, **body):
    body = {"prompt_token_ids": PROMPT, "temperature": 0, "max_tokens": 1, "logprobs": 0, **body}
    return server.http.post("/generate", json=body).json()


def test_on_vllm_embeddings_give_the_logits_that_transformers_gives(listener, speech):
    logprobs, model = [], speech[1]
    for embeddings in (sound(1), sound(2), sound(1)):
        reply = generate(listener, prompt_embeds=embeddings.tolist())
        before, _, after = model.get_input_embeddings()(torch.tensor(PROMPT))
        inputs = torch.cat([before[None], embeddings, after[None]])[None]
        best = model(inputs_embeds=inputs).logits[0, -1].log_softmax(0).max(0)
        assert (reply["token_ids"], reply["num_prompt_tokens"]) == ([[best.indices.item()]], [202])
        assert reply["cumulative_logprob"] == pytest.approx([best.values.item()], abs=1e-3)
        logprobs += reply["cumulative_logprob"]
    assert abs(logprobs[0] - logprobs[1]) > 0.01
    assert generate(listener, prompt_token_ids=[3187])["code"] == 0


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"prompt_embeds": [0.5] * WIDTH}, "rows"),
        ({"prompt_embeds": [[]]}, "rows"),
        ({"prompt_embeds": "AAAA"}, "rows"),
        ({"prompt_embeds": [[0.5] * WIDTH, [0.5]]}, "64 numbers"),
        ({"prompt_embeds": [[[0.5] * WIDTH]]}, "numbers"),
        ({"prompt_embeds": [["NaN"] * WIDTH]}, "numbers"),
        ({"prompt_embeds": [[1e39] * WIDTH]}, "finite"),
        ({"prompt_embeds": [[0.5] * 63]}, "64"),
        ({"prompt_embeds": [[0.5] * WIDTH] * 1024}, "1024"),
        ({"prompt_embeds": [[0.5] * WIDTH], "prompt_token_ids": [3187]}, "no place"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_on_vllm_bad_embeddings_never_reach_the_engine(listener, body, cause):
    reply = generate(listener, **body)
    assert (reply["code"], reply["text"]) == (4002, "")
    assert cause in reply["msg"]
    assert listener.replicas == [("ready", 0)]


def test_on_vllm_an_answer_about_audio_is_resumed(listener):
    body = {"prompt_embeds": sound(3).tolist(), "max_tokens": 20, "ignore_eos": True}
    [undisturbed] = generate(listener, **body)["token_ids"]
    assert generate(listener, **body, **SEAMED)["token_ids"] == [undisturbed]
    assert len(undisturbed) == 20


def test_a_vllm_plug_in_registers_a_class(cpu_vllm, speech, launch, tmp_path):
    (package := tmp_path / "speech-1.dist-info").mkdir()
    (package / "METADATA").write_text("Metadata-Version: 2.1\nName: speech\nVersion: 1\n")
    entry = "[vllm.general_plugins]\nspeech = tests.support.speech_model:register\n"
    (package / "entry_points.txt").write_text(entry)
    environment = {"PYTHONPATH": f"{ROOT}:{tmp_path}"}
    server = launch(speech[0], *FLAGS, engine="vllm", env=environment).wait_until_ready()
    assert generate(server, prompt_token_ids=[3187])["code"] == 0
    assert "--enable-mm-embeds" in generate(server, prompt_embeds=sound(1).tolist())["msg"]
    front = server.front
    assert not [part.path for part in front.memory_maps() if "torch" in part.path]
