"""Adapters, and waits that are not for memory: for an adapter's slot, and for a KV connector."""

import copy
import json
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch

from tests.support.asking import ask_whole
from tests.support.readings import load, reading, samples
from tests.support.server import Server, wait_for
from tests.support.usage import requests_by

PROMPT = list(b"A mill wheel turns")
CONNECTOR = {
    "kv_connector": "SlowConnector",
    "kv_connector_module_path": "tests.support.slow_connector",
    "kv_role": "kv_both",
}


@pytest.fixture(scope="module")
def adapted(vllm_v2, tiny, tmp_path_factory):
    folder, models = tmp_path_factory.mktemp("adapters"), {"base": tiny.model}
    config = peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    for seed, name in enumerate(["one", "two"]):
        torch.manual_seed(seed)
        models[name] = peft.get_peft_model(copy.deepcopy(tiny.model), config).eval()
        models[name].save_pretrained(folder / name)
    flags = ["--lora-modules", f"one={folder}/one", f"two={folder}/two", "--max-loras", "1"]
    flags += ["--served-model-name", "base", "--dtype", "float16", "--max-num-seqs", "8"]
    flags += ["--kv-transfer-config", json.dumps(CONNECTOR)]
    with Server(tiny.folder, *flags, engine="vllm", vllm=vllm_v2) as server:
        server.models = models
        yield server.wait_until_ready()


def test_each_adapter_is_listed_under_its_base(adapted):
    cards = adapted.http.get("/v1/models").json()["data"]
    assert {card["id"]: card["parent"] for card in cards} == {
        "base": None,
        "one": "base",
        "two": "base",
    }


def test_routers_and_the_ledger_see_which_adapter_is_in_use(adapted):
    def info():
        [labels] = [s.labels for s in samples(adapted) if s.name == "vllm:lora_requests_info"]
        return labels["running_lora_adapters"], labels["max_lora"]

    body = {"model": "two", "prompt": PROMPT, "max_tokens": 100, "ignore_eos": True}
    with adapted.stream("/v1/completions", body) as chunks:
        next(chunks)
        assert info() == ("two", "1")
    wait_for(lambda: info() == ("", "1"))
    assert requests_by(adapted, "model")["two"]


def test_each_adapter_equals_peft(adapted):
    def logprobs(name):
        answer = ask_whole(adapted, model=name, prompt=PROMPT, echo=True, logprobs=0, max_tokens=0)
        return answer.only.logprobs["token_logprobs"][1:]

    with ThreadPoolExecutor() as clients:
        served = dict(zip(adapted.models, clients.map(logprobs, adapted.models), strict=True))
    for name, model in adapted.models.items():
        ids = torch.tensor([PROMPT])
        rows = model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])
        expected = pytest.approx(rows[:, 0].tolist(), abs=0.05)
        assert [other for other in served if served[other] == expected] == [name]


@pytest.mark.parametrize(
    "waiting", [{"model": "two"}, {"cache_salt": "slow lookup"}], ids=["slot", "connector"]
)
def test_a_wait_that_is_not_for_memory_preempts_nothing(adapted, waiting):
    bulk = {"model": "one", "n": 3, "max_tokens": 30, "service_tier": "flex", "ignore_eos": True}
    with ThreadPoolExecutor() as clients:
        answer = clients.submit(ask_whole, adapted, **bulk)
        wait_for(lambda: load(adapted) == (3, 0))
        assert ask_whole(adapted, **waiting, max_tokens=2).usage["completion_tokens"] == 2
    assert answer.result().usage["completion_tokens"] == 90
    assert reading(adapted, "vllm:num_preemptions_total") == 0
