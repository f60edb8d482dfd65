"""LoRA adapters for the tiny model, and what peft itself makes of them."""

import copy

import peft
import pytest
import torch

from tests.support.asking import ask_whole

PROMPT = list(b"A mill wheel turns, and the water runs on")


def save_adapter(model, folder, seed, **settings):
    """Gives the model with the adapter."""
    torch.manual_seed(seed)
    settings = {"r": 8, "target_modules": ["q_proj", "v_proj"], "lora_dropout": 0.5} | settings
    config = peft.LoraConfig(init_lora_weights=False, **settings)
    adapted = peft.get_peft_model(copy.deepcopy(model), config).eval()
    adapted.save_pretrained(folder)
    return adapted


def logprobs_of(model, ids):
    """Of each token but the first, to compare with a server's."""
    ids = torch.tensor([ids])
    rows = model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])
    return rows[:, 0].tolist()


def whose(models, ids, logprobs):
    """The names of the models that give these logprobs to the last of the ids."""
    return [
        name
        for name, model in models.items()
        if logprobs == pytest.approx(logprobs_of(model, ids)[-len(logprobs) :], abs=0.05)
    ]


def answered_by(server, models, name):
    """It generates, so that a stale prefix cache would show."""
    options = {"max_tokens": 6, "logprobs": 0, "ignore_eos": True, "return_token_ids": True}
    choice = ask_whole(server, model=name, prompt=PROMPT, **options).only
    return whose(models, PROMPT + choice.token_ids, choice.logprobs["token_logprobs"])


def load_adapter(server, name, path, **options):
    body = {"lora_name": name, "lora_path": str(path), **options}
    return server.http.post("/v1/load_lora_adapter", json=body)


def unload_adapter(server, name):
    return server.http.post("/v1/unload_lora_adapter", json={"lora_name": name})
