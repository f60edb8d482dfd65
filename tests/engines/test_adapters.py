"""PEFT adapters: merged as the model."""

import json
from pathlib import Path

import peft
import psutil
import pytest
import torch
import transformers

from engine_worker.weights import adapter_cache as cache
from shared.errors import StartError
from shared.settings import EngineSettings
from tests.support.asking import ask, ask_whole
from tests.support.server import wait_for
from tests.support.smollm import MODEL
from tests.support.trainer import save_tiny_model

PROMPT = [6403, 1980, 253, 655]


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    """Its folder, and what peft itself generates with it."""
    base = transformers.AutoModelForCausalLM.from_pretrained(
        save_tiny_model(tmp_path_factory.mktemp("base"))
    )
    config = peft.LoraConfig(
        r=8,
        lora_alpha=16,
        target_modules=["q_proj", "v_proj"],
        init_lora_weights=False,
        task_type="CAUSAL_LM",
    )
    model = peft.get_peft_model(base, config).eval()
    model.save_pretrained(folder := tmp_path_factory.mktemp("adapter"))
    with torch.inference_mode():
        ids = model.generate(input_ids=torch.tensor([PROMPT]), max_new_tokens=12, do_sample=False)
        logprobs = model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]
    return folder, ids[0, len(PROMPT) :].tolist(), logprobs[len(PROMPT) - 1 :].tolist()


def test_a_merged_adapter_equals_peft(launch, engine, adapter, tmp_path, reference):
    folder, ids, logprobs = adapter
    flags = ["--dtype", "float32", "--state-dir", str(tmp_path)]
    server = launch(str(folder), *flags, engine=engine).wait_until_ready()
    choice = ask(server, prompt=PROMPT, max_tokens=12, logprobs=0, return_token_ids=True).only
    assert choice.token_ids == ids
    assert choice.logprobs["token_logprobs"] == pytest.approx(logprobs, abs=1e-3)
    plain = reference.generate(torch.tensor([PROMPT]), max_new_tokens=12, do_sample=False)
    assert plain[0, len(PROMPT) :].tolist() != ids
    assert ask_whole(server, max_tokens=1).usage["prompt_tokens"] > 1  # the template came along


def test_an_interrupted_merge_leaves_no_model_and_a_whole_one_is_reused(
    launch, adapter, tmp_path, monkeypatch
):
    store = tmp_path / "merged"
    first = launch(str(adapter[0]), "--state-dir", str(tmp_path), engine="portable")
    wait_for(lambda: any(store.glob("draft/*")), 200)
    family = psutil.Process(first.process.pid).children(recursive=True)
    for process in [*reversed(family), first.process]:
        process.kill()
    assert {path.name for path in store.iterdir()} <= {"draft", "lock"}
    settings = EngineSettings(str(adapter[0]), state_dir=str(tmp_path))
    merged = cache.with_adapter_merged(settings, "portable")
    assert Path(merged.model, "model.safetensors").exists()
    assert not (store / "draft").exists()
    monkeypatch.setattr(cache, "_merge", pytest.fail)
    assert cache.with_adapter_merged(settings, "portable") == merged


def test_a_changed_adapter_is_merged_again_and_old_ones_go(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_merge", lambda adapter, merged, *_: merged.mkdir())
    (tmp_path / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": MODEL}))
    settings = EngineSettings(str(tmp_path), state_dir=str(tmp_path / "state"))
    merged = []
    for version in range(cache.MAX_MERGED_MODELS + 2):
        (tmp_path / "adapter_model.safetensors").write_bytes(bytes([version]))
        merged.append(cache.with_adapter_merged(settings, "portable").model)
    kept = {str(path) for path in (tmp_path / "state/merged").iterdir() if path.is_dir()}
    assert len(set(merged)) == len(merged)
    assert merged[-1] in kept
    assert len(kept) == cache.MAX_MERGED_MODELS


def test_a_missing_base_is_named(tmp_path):
    config = {
        "base_model_name_or_path": "./no-such-base",
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
    }
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    with pytest.raises(StartError, match="no-such-base"):
        cache.with_adapter_merged(
            EngineSettings(str(tmp_path), state_dir=str(tmp_path)), "portable"
        )
