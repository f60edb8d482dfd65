"""What the tests of trainers' routes ask of a server, and what they hold its answers to."""

import torch

from tests.support.asking import COMPLETIONS
from tests.support.server import wait_for

# They share more than a block of the prefix cache, and need both replicas' slots.
PROMPTS = ["The mill wheel turns. " * 30 + str(number) for number in range(8)]
NORM = "model.norm.weight"
# Between a served logprob and transformers' own. Other weights are off by whole units.
TOLERANCE = 2e-3


def rl_flags(replicas, timeout=120):
    sizes = ["--replicas", str(replicas), "--max-num-seqs", "4", "--dtype", "float32"]
    return ["--enable-rl", "--weight-sync-timeout", str(timeout), *sizes]


def wait_until_up(server):
    wait_for(lambda: {state for state, _ in server.replicas} == {"ready"}, 300)
    return server


def error_of(response):
    return response.status_code, response.json()["error"]["code"]


def status(server):
    return server.http.get("/status").json()["models"][0]


def from_disk(server, folder, **fields):
    return server.http.post("/update_weights_from_disk", json={"model_path": str(folder), **fields})


def asking(prompt=PROMPTS, **options):
    scored = {"logprobs": 0, "return_token_ids": True, "ignore_eos": True}
    return {"prompt": prompt, "max_tokens": 8, "temperature": 1, **scored, **options}


def complete(server, prompt=PROMPTS, **options):
    reply = server.http.post(COMPLETIONS, json=asking(prompt, **options), timeout=300)
    return reply.raise_for_status().json()["choices"]


@torch.no_grad()
def gaps(model, choice, temperature=1):
    """For each token, how far its served logprob is from the model's."""
    prompt, answer = choice["prompt_token_ids"], choice["token_ids"]
    logits = model(torch.tensor([prompt + answer]), logits_to_keep=len(answer) + 1).logits[0, :-1]
    own = (logits.float() / temperature).log_softmax(1)[range(len(answer)), answer]
    return (own - torch.tensor(choice["logprobs"]["token_logprobs"])).abs()


def largest_gap(server, model, /, temperature=1, **options):
    choices = complete(server, temperature=temperature, **options)
    return max(float(gaps(model, choice, temperature).max()) for choice in choices)


def serves(server, model, /, **options):
    return largest_gap(server, model, **options) < TOLERANCE
