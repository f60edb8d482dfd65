"""TRL 0.21's routes for rollouts and weight updates, on two replicas of each engine."""

import json
import os
import re
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from bench.servers import STAY_LOCAL
from tests.support.asking import COMPLETIONS, ask_streamed, ask_whole
from tests.support.reloading import kill_front, reload
from tests.support.rollouts import NORM, PROMPTS, error_of, rl_flags, status, wait_until_up
from tests.support.server import CPU_VLLM, ROOT, Server, wait_for
from tests.support.smollm import END, KIWI, force
from tests.support.trainer import Trainer, save_tiny_model, tiny_model

TIMEOUT = 6


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="module")
def pair(engine, folder):
    with Server(folder, *rl_flags(2, 120), engine=engine) as server:
        wait_until_up(server.wait_until_ready())
        server.first_draws = rollout(server, ["a"], n=8, temperature=2, max_tokens=100)
        yield server


@pytest.fixture(scope="module")
def impatient(folder):
    """Waiting for the trainer takes longer than a stall may, and must not count as one."""
    with Server(folder, *rl_flags(1, TIMEOUT), "--stall-timeout", "4", engine="portable") as server:
        yield server.wait_until_ready()


@pytest.fixture
def trainer(pair):
    """It has joined, and the server has the weights of seed 0."""
    trainer = Trainer(pair).join()
    trainer.update(tiny_model(0))
    return trainer


@pytest.fixture(scope="module")
def greedy(tokenizer):
    def answers(model, prompts=PROMPTS, max_tokens=8):
        batches = (tokenizer(prompt, return_tensors="pt") for prompt in prompts)
        return [
            model.generate(**batch, max_new_tokens=max_tokens)[
                0, batch.input_ids.shape[1] :
            ].tolist()
            for batch in batches
        ]

    return answers


def roll(server, prompts=PROMPTS, **options):
    body = {"prompts": prompts, "temperature": 0, "max_tokens": 8, **options}
    return server.http.post("/generate/", json=body)


def rollout(server, prompts=PROMPTS, **options):
    return roll(server, prompts, **options).raise_for_status().json()["completion_ids"]


def chat(server):
    return server.http.post(COMPLETIONS, json={"prompt": "Hello", "max_tokens": 2})


def completions(server):
    answer = ask_whole(server, prompt=PROMPTS, max_tokens=8, return_token_ids=True)
    return [choice.token_ids for choice in answer.choices]


def test_fresh_replicas_do_not_repeat_each_others_draws(pair):
    assert len({tuple(ids[:8]) for ids in pair.first_draws}) == 8


@pytest.mark.parametrize("engine", ["vllm"], indirect=True)  # the client cannot tell them apart
def test_trls_client_generates_and_sends_weights(cpu_vllm, pair, greedy):
    script, port = ROOT / "tests/support/trl_trainer.py", pair.http.base_url.port
    result = subprocess.run(
        [CPU_VLLM / "bin/python", "-P", script, str(port), json.dumps(PROMPTS)],
        env={**os.environ, **STAY_LOCAL, "PYTHONPATH": str(ROOT), "no_proxy": "*"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    before, after = json.loads(re.search(r"^\[\[\[.*", result.stdout, re.MULTILINE)[0])
    assert (before, after) == (greedy(tiny_model(0)), greedy(tiny_model(1)))
    assert before != after


def test_both_replicas_answer_with_the_new_weights_and_no_old_cache(pair, trainer, greedy):
    assert pair.http.get("/get_world_size/").json() == {"world_size": 1}
    assert pair.http.get("/health/").json() == {"status": "ok"}
    rollout(pair)
    trainer.send(tiny_model(2).named_parameters())  # the rollout ends this update
    with ThreadPoolExecutor() as clients:
        long = clients.submit(rollout, pair, max_tokens=200, generation_kwargs={"ignore_eos": True})
        wait_for(lambda: all(replica["running"] for replica in status(pair)["replicas"]))
    assert [ids[:8] for ids in long.result()] == greedy(tiny_model(2))


def test_some_tensors_in_another_dtype_change_only_themselves(pair, trainer, greedy):
    model, donor = tiny_model(0), tiny_model(3).bfloat16()
    names = ["model.layers.0.self_attn.k_proj.weight", "model.layers.1.mlp.up_proj.weight"]
    trainer.send((name, donor.get_parameter(name)) for name in names)
    for name in names:
        model.get_parameter(name).data.copy_(donor.get_parameter(name))
    assert rollout(pair) == greedy(model) != greedy(tiny_model(0))


def test_a_tied_tensor_may_come_under_both_names(pair, trainer, greedy):
    tensors = tiny_model(9).state_dict()
    assert "lm_head.weight" in tensors
    trainer.send(tensors.items())
    assert rollout(pair) == greedy(tiny_model(9))


def test_a_rollout_that_has_begun_ends_on_its_own_weights(pair, trainer, greedy):
    options = {"n": 24, "max_tokens": 60, "generation_kwargs": {"ignore_eos": True}}
    with ThreadPoolExecutor() as clients:
        begun = clients.submit(rollout, pair, PROMPTS[:1], **options)
        wait_for(lambda: status(pair)["interactive"]["waiting"] > 8)
        trainer.update(tiny_model(10))
    assert [ids[:8] for ids in begun.result()] == greedy(tiny_model(0), PROMPTS[:1]) * 24


def test_after_a_close_a_rollout_ends_only_a_whole_update(pair, trainer, greedy):
    tensors = list(tiny_model(11).named_parameters())
    trainer.send(tensors[:8])
    trainer.call("close_communicator")
    assert error_of(roll(pair)) == (503, "weights_stale")
    assert completions(pair) == greedy(tiny_model(0))
    trainer.join().send(tensors)
    trainer.call("close_communicator")
    assert rollout(pair) == greedy(tiny_model(11))


def test_answers_come_in_the_order_of_their_prompts(pair, trainer, greedy):
    first, second = greedy(tiny_model(0), PROMPTS[:2])
    assert rollout(pair, PROMPTS[:2], n=3) == [first] * 3 + [second] * 3
    assert rollout(pair, PROMPTS[:1]) == [first]


def test_options_of_a_rollout(pair, tokenizer):
    [ids] = pair.http.post("/generate/", json={"prompts": ["a"]}).json()["completion_ids"]
    assert len(ids) == 16
    assert rollout(pair, ["a"], generation_kwargs={"max_tokens": 2, **force(KIWI)}) == [[KIWI] * 2]
    for narrow in ({"top_k": 1}, {"top_p": 0.0001}, {"min_p": 1}):
        assert rollout(pair, ["a"], temperature=1, **narrow) == rollout(pair, ["a"])
    pushed = {"logit_bias": {KIWI: 30}}
    assert rollout(pair, ["a"], repetition_penalty=50, generation_kwargs=pushed)[0].count(KIWI) < 8
    seeded = {"temperature": 1, "n": 2, "generation_kwargs": {"seed": 7}}
    one, other = rollout(pair, ["a"], **seeded)
    assert one != other
    assert rollout(pair, ["a"], **seeded) == [one, other]
    for *ids, last in rollout(
        pair, ["a"], n=3, temperature=1, guided_decoding_regex="[0-9]{3}-[ab]"
    ):
        assert (bool(re.fullmatch("[0-9]{3}-[ab]", tokenizer.decode(ids))), last) == (True, END)


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"prompts": []}, "prompts"),
        ({"images": ["AAAA"]}, "images"),
        ({"images": ["AAAA"] * 8}, "images"),
        ({"guided_decoding_regex": "(a["}, "guided_decoding_regex"),
        ({"generation_kwargs": {"temprature": 1}}, "temprature"),
        ({"generation_kwargs": {"top_p": 2}}, "top_p"),
    ],
)
def test_a_bad_rollout_is_refused(pair, options, field):
    response = roll(pair, **options)
    assert (response.status_code, response.json()["error"]["param"]) == (400, field)


def test_a_wrong_call_is_refused_before_any_collective(pair, trainer, greedy):
    right = {"name": NORM, "dtype": "torch.float32", "shape": [64]}
    for field, wrong in (("name", "model.nom.weight"), ("shape", [65]), ("dtype", "torch.int8")):
        response = trainer.call("update_named_param", **right | {field: wrong})
        assert (response.status_code, response.json()["error"]["param"]) == (400, field)
    gpu = "5c3f1f6e-0b1a-4c7d-9e2f-0123456789ab"
    for field, wrong in (("world_size", 3), ("host", "trainer"), ("client_device_uuid", gpu)):
        assert trainer.announce_join(**{field: wrong}).json()["error"]["param"] == field
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert trainer.announce_join(port=taken.getsockname()[1]).json()["error"]["param"] == "port"
    assert chat(pair).status_code == 200
    trainer.update(tiny_model(4))
    assert rollout(pair) == greedy(tiny_model(4))
    assert trainer.call("close_communicator").json().keys() == {"message"}
    assert error_of(trainer.call("update_named_param", **right)) == (409, "conflict")


def test_no_answer_mixes_two_versions(pair, trainer, greedy):
    ask = {"prompt": PROMPTS[0], "max_tokens": 300, "ignore_eos": True, "return_token_ids": True}
    old = ask_whole(pair, **ask).only.token_ids
    first, *rest = tiny_model(5).named_parameters()
    with ThreadPoolExecutor() as clients:
        begun = clients.submit(ask_streamed, pair, **ask)
        wait_for(lambda: status(pair)["interactive"]["started"])
        trainer.send([first])
        held = clients.submit(ask_whole, pair, **ask)
        wait_for(lambda: status(pair)["interactive"]["waiting"])
        assert pair.http.post("/tokenize", json={"prompt": "a"}).status_code == 200
        trainer.send(rest)
        assert not held.done()
        trainer.call("reset_prefix_cache")
    assert begun.result().only.token_ids == old
    assert [held.result().only.token_ids[:8]] == greedy(tiny_model(5), PROMPTS[:1])


def test_a_restarted_worker_gets_the_weights_back_and_the_next_update(pair, trainer, greedy):
    trainer.update(model := tiny_model(6))
    with ThreadPoolExecutor() as clients:
        long = clients.submit(rollout, pair, max_tokens=200, generation_kwargs={"ignore_eos": True})
        wait_for(lambda: all(replica["running"] for replica in status(pair)["replicas"]))
        pair.workers[0].kill()
    assert [ids[:8] for ids in long.result()] == greedy(model)
    wait_for(lambda: ("ready", 1) in pair.replicas, 300)
    assert pair.http.get("/health/").status_code == 200
    assert rollout(pair) == greedy(model)
    trainer.update(tiny_model(7))  # in the same group
    assert rollout(pair) == greedy(tiny_model(7))
    assert pair.http.get("/health").json()["status"] == "ok"


def test_a_trainer_that_never_comes_or_sends_leaves_the_old_weights_serving(impatient):
    trainer = Trainer(impatient)
    trainer.announce_join().raise_for_status()
    before = rollout(impatient)
    assert "could not join" in trainer.announce(NORM, torch.ones(64)).json()["error"]["message"]
    trainer.join().announce(NORM, torch.ones(64)).raise_for_status()
    assert chat(impatient).status_code == 200
    assert (rollout(impatient), impatient.replicas) == (before, [("ready", 0)])


def test_a_stream_that_outlasts_the_wait_ends_with_an_error(launch, folder, greedy):
    server = launch(folder, *rl_flags(1, 3), engine="portable").wait_until_ready()
    trainer, model = Trainer(server).join(), tiny_model(7)
    ask = {"prompt": "a", "max_tokens": 8000, "n": 16, "ignore_eos": True}
    with server.stream(COMPLETIONS, ask) as events:
        next(events)
        trainer.update(model)
        *_, last = events
    assert last["error"]["code"] == "weights_changed"
    assert rollout(server) == greedy(model)


@pytest.mark.parametrize("moment", ["between tensors", "in a broadcast"])
def test_half_an_update_is_never_served(impatient, greedy, moment):
    trainer, model = Trainer(impatient).join(), tiny_model(8)
    trainer.update(tiny_model(0))
    first, second, *_ = model.named_parameters()
    trainer.send([first])
    if moment == "in a broadcast":
        trainer.announce(*second)
    trainer.group = None
    assert completions(impatient) == greedy(tiny_model(0))
    if moment == "in a broadcast":
        assert error_of(roll(impatient)) == (503, "weights_stale")
    successor = Trainer(impatient).join()
    assert rollout(impatient) == greedy(tiny_model(0))
    successor.update(model)
    assert rollout(impatient) == greedy(model)


def test_the_next_front_knows_what_the_trainer_has_done(impatient, greedy):
    trainer = Trainer(impatient).join()
    trainer.update(tiny_model(1))
    reload(impatient)
    trainer.update(model := tiny_model(2))  # in the same group
    assert rollout(impatient) == greedy(model)
    wait_for(lambda: len(impatient.fronts) == 1)
    first, *rest = (model := tiny_model(3)).named_parameters()
    trainer.send([first])
    kill_front(impatient)
    trainer.send(rest)
    assert rollout(impatient) == greedy(model)
    kill_front(impatient)
    assert rollout(impatient) == greedy(model)
    impatient.worker.kill()
    assert rollout(impatient) == greedy(model)
    assert impatient.replicas == [("ready", 1)]


def test_an_engine_that_cannot_be_trained_does_not_start(launch):
    assert "--enable-rl needs" in launch("echo", "--enable-rl").fatal_error()
