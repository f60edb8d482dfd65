"""vLLM's routes for trainers, and updates from a folder, on each engine."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

from bench.trainer import TransferTrainer
from gateway.supervisor.folders import socket_folders
from tests.support.asking import COMPLETIONS
from tests.support.readings import reading
from tests.support.reloading import kill_front, reload
from tests.support.rollouts import (
    NORM,
    TOLERANCE,
    asking,
    complete,
    error_of,
    from_disk,
    gaps,
    largest_gap,
    rl_flags,
    serves,
    status,
)
from tests.support.server import Server, wait_for
from tests.support.smollm import END
from tests.support.trainer import save_tiny_model, tiny_model

LONG = 1000
ADAPTER_TOLERANCE = 0.05


@pytest.fixture(scope="module")
def trained(engine, tmp_path_factory):
    flags = [*rl_flags(1), "--logprobs-mode", "processed_logprobs", "--enable-lora"]
    with Server(save_tiny_model(tmp_path_factory.mktemp("tiny")), *flags, engine=engine) as server:
        yield server.wait_until_ready()


@pytest.fixture(scope="module")
def joined(trained):
    return TransferTrainer(trained.http).join()


@pytest.fixture
def trainer(joined):
    """The server has the weights of seed 0, as version "old"."""
    joined.update(tensors(0), weight_version="old")
    yield joined
    joined.call("resume")


def tensors(seed):
    return dict(tiny_model(seed).named_parameters())


def version(server):
    return server.http.get("/weight_info").json()["weight_version"]


def wait_for_tokens(server):
    before = reading(server, "vllm:generation_tokens_total")
    wait_for(lambda: reading(server, "vllm:generation_tokens_total") > before + 8)


def streamed(server, **options):
    choice = {"token_ids": [], "logprobs": {"token_logprobs": []}}
    with server.stream(COMPLETIONS, asking("a", **options)) as events:
        for [part] in (event["choices"] for event in events if event != "[DONE]"):
            choice["token_ids"] += part.pop("token_ids")
            choice["logprobs"]["token_logprobs"] += part.pop("logprobs")["token_logprobs"]
            choice |= part
    return choice


def test_the_server_describes_itself_as_vllm_does(trained, engine):
    config = trained.http.get("/server_info?config_format=json").json()["vllm_config"]
    model = config["model_config"]
    facts = model["dtype"], model["quantization"], model["logprobs_mode"]
    assert facts == ("torch.float32", None, "processed_logprobs")
    assert config["lora_config"]["max_loras"] == {"vllm": 1, "portable": 4}[engine]
    assert config["weight_transfer_config"] == {"backend": "gloo"}


def test_logprobs_are_those_that_a_token_was_drawn_with(trained, trainer):
    assert serves(trained, tiny_model(0), temperature=0.6)
    [choice] = complete(trained, "a", top_k=2, logprobs=3)
    for top in choice["logprobs"]["top_logprobs"]:
        likeliest = torch.tensor(sorted(top.values())[-2:])
        assert float(likeliest.exp().sum()) == pytest.approx(1, abs=1e-4)


def test_one_request_may_hold_a_large_step(trained):
    end = {"ignore_eos": False, "logit_bias": {END: 100}}
    assert len(complete(trained, [[5]] * 9, n=128, max_tokens=4000, **end)) == 1152


def test_an_update_may_come_in_pieces_or_repeat_the_last_list(trained, trainer):
    trainer.call("start_weight_update")
    trainer.send(tensors(1), is_listed=False).raise_for_status()
    assert trainer.call("finish_weight_update").json()["weight_version"] == version(trained)
    assert serves(trained, tiny_model(1))
    trainer.call("start_weight_update")
    pairs = list(tensors(2).items())
    for piece in (pairs[:5], pairs[5:]):
        trainer.send(dict(piece)).raise_for_status()
    trainer.call("finish_weight_update", weight_version="step 2")
    [choice] = complete(trained, "a")
    assert choice["weight_versions"] == [{"version": "step 2", "tokens": 8}]
    assert serves(trained, tiny_model(2))
    assert trainer.call("reset_prefix_cache").json() == {"success": True}


def test_a_wrong_tensor_does_not_hang_the_trainer_and_nothing_is_applied(trained, trainer):
    trainer.call("start_weight_update")
    trainer.send(tensors(1)).raise_for_status()
    refusal = trainer.send({NORM: torch.ones(65)})
    assert (refusal.status_code, NORM in refusal.text) == (400, True)
    assert error_of(trainer.call("finish_weight_update")) == (409, "conflict")
    assert (serves(trained, tiny_model(0)), version(trained)) == (True, "old")
    trainer.update(tensors(1))
    assert error_of(trainer.call("finish_weight_update")) == (409, "conflict")
    assert "had already ended" in trainer.send(tensors(2)).text
    assert serves(trained, tiny_model(1))


def test_a_tensor_with_nan_or_in_a_shorter_dtype_than_announced_is_refused(trained, trainer):
    class Mislabelled:
        dtype, shape, data = torch.float32, [64], torch.ones(64).bfloat16()

    for tensor in (torch.zeros(64) / 0, Mislabelled):
        trainer.call("start_weight_update")
        assert f"{NORM} has NaN" in trainer.send({NORM: tensor}).text
        assert error_of(trainer.call("finish_weight_update")) == (409, "conflict")
    assert serves(trained, tiny_model(0))


@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        ("update_weights", {"update_info": {"ipc_handles_pickled": "gAQu"}}, "ipc_handles_pickled"),
        ("update_weights", {"update_info": {"names": [NORM]}}, "equally long"),
        ("start_weight_update", {"is_checkpoint_format": False}, "is_checkpoint_format"),
        ("finish_weight_update", {"baseline": {}}, "baseline"),
        ("pause?mode=later", {}, "mode"),
        ("init_weight_transfer_engine", {"rank_offset": 2}, "rank_offset"),
        ("init_weight_transfer_engine", {"packed": True}, "packed"),
    ],
)
def test_what_is_not_honoured_is_refused_by_name(joined, route, body, cause):
    if route.startswith("init"):
        place = {"master_address": "127.0.0.1", "master_port": 1, "rank_offset": 1, "world_size": 2}
        body = {"init_info": place | body}
    refusal = joined.call(route, **body)
    assert (refusal.status_code, cause in refusal.json()["error"]["message"]) == (400, True)


def test_a_kept_answer_says_which_weights_made_each_token(trained, trainer):
    with ThreadPoolExecutor() as clients:
        stream = clients.submit(streamed, trained, max_tokens=LONG)
        whole = clients.submit(complete, trained, "a", max_tokens=LONG)
        wait_for(lambda: status(trained)["interactive"]["started"] == 2)
        wait_for_tokens(trained)
        assert trainer.call("pause?mode=keep&clear_cache=false").json() == {"status": "paused"}
        new = clients.submit(complete, trained, "a")
        trainer.update(tensors(1), weight_version="new")
        assert trained.http.get("/is_paused").json() == {"is_paused": True}
        assert trained.http.get("/health").status_code == 200
        assert (status(trained)["is_paused"], status(trained)["weight_version"]) == (True, "new")
        assert not any(answer.done() for answer in (stream, whole, new))
        trainer.call("resume")
    assert new.result()[0]["weight_versions"] == [{"version": "new", "tokens": 8}]
    for choice in (stream.result(), *whole.result()):
        before, after = choice["weight_versions"]
        cut = before["tokens"]
        assert (before["version"], after) == ("old", {"version": "new", "tokens": LONG - cut})
        assert gaps(tiny_model(0), choice)[:cut].max() < TOLERANCE
        assert gaps(tiny_model(1), choice)[cut:].max() < TOLERANCE


@pytest.mark.parametrize("pause", ["pause", "pause?mode=wait", "is_not_paused"])
def test_no_other_answer_spans_an_update(trained, trainer, pause):
    with ThreadPoolExecutor() as clients:
        stream = clients.submit(streamed, trained, max_tokens=LONG)
        wait_for_tokens(trained)
        if pause.startswith("pause"):
            trainer.call(pause).raise_for_status()
        trainer.update(tensors(1))
        trainer.call("resume")
    choice = stream.result()
    count = len(choice["token_ids"])
    assert (choice["finish_reason"], count < LONG) == (
        ("abort", True) if pause == "pause" else ("length", False)
    )
    assert choice["weight_versions"] == [{"version": "old", "tokens": count}]
    assert gaps(tiny_model(0), choice).max() < TOLERANCE


def test_an_answer_that_cannot_name_versions_finishes_before_a_pause(trained, trainer):
    body = {"prompt": "a", "max_tokens": 300, "ignore_eos": True, "best_of": 2}
    with ThreadPoolExecutor() as clients:
        best = clients.submit(trained.http.post, COMPLETIONS, json=body)
        wait_for_tokens(trained)
        trainer.call("pause?mode=keep").raise_for_status()
        assert best.result(timeout=30).json()["usage"]["completion_tokens"] >= 300


def test_a_pause_and_the_group_outlast_the_front_and_the_worker(trained, trainer):
    trainer.call("pause?mode=keep")
    kill_front(trained)
    assert trained.http.get("/is_paused").json() == {"is_paused": True}
    trainer.update(tensors(3))
    trainer.call("resume")
    reload(trained)
    trained.worker.kill()
    # Part of a model, on top of an earlier update, while no worker is there.
    trainer.update({NORM: (norm := torch.rand(64) + 0.5)})
    (model := tiny_model(3)).get_parameter(NORM).data = norm
    assert serves(trained, model)


def test_a_folder_is_copied_and_the_server_keeps_only_two_copies(trained, trainer, tmp_path):
    for seed in (4, 5, 6):
        tiny_model(seed).save_pretrained(tmp_path / "step", max_shard_size="200KB")
        reply = from_disk(trained, tmp_path / "step", weight_version=f"step {seed}").json()
        shutil.rmtree(tmp_path / "step")
    assert (reply["weight_version"], serves(trained, tiny_model(6))) == ("step 6", True)
    trainer.update({NORM: (norm := torch.rand(64) + 0.5)})
    (model := tiny_model(6)).get_parameter(NORM).data = norm
    assert serves(trained, model)
    [folder] = socket_folders().glob(f"headrace-{trained.process.pid}-*/weights")
    assert sum(path.is_dir() for path in folder.iterdir()) == 2


def cut_short(folder):
    (file := max(folder.glob("*.safetensors"))).write_bytes(file.read_bytes()[:-1])


def change_tensors(change):
    def rewrite(folder):
        saved = load_file(file := max(folder.glob("*.safetensors")))
        save_file({name: t.clone() for name, t in change(saved).items()}, file)

    return rewrite


def change_config(folder):
    config = json.loads((file := folder / "config.json").read_text())
    file.write_text(json.dumps(config | {"hidden_act": "gelu"}))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (cut_short, "is cut short"),
        (lambda folder: max(folder.glob("*.safetensors")).unlink(), "there is no file"),
        (change_tensors(lambda saved: dict(list(saved.items())[1:])), "lacks 1 tensors"),
        (
            change_tensors(lambda saved: saved | {NORM: torch.ones(65)}),
            "is [65], and the model's [64]",
        ),
        (change_tensors(lambda saved: saved | {NORM: torch.ones(64).int()}), "must be float32"),
        (change_tensors(lambda saved: saved | {"score.weight": torch.ones(1)}), "score.weight"),
        (change_tensors(lambda saved: saved | {NORM: torch.zeros(64) / 0}), "has NaN"),
        (lambda folder: (folder / "model.safetensors").touch(), "delete the older"),
        (lambda folder: (folder / "adapter_config.json").touch(), "holds an adapter"),
        (change_config, "hidden_act is gelu"),
        (shutil.rmtree, "there is no folder"),
    ],
)
def test_a_torn_or_mismatched_checkpoint_changes_nothing(trained, trainer, tmp_path, damage, cause):
    tiny_model(7).save_pretrained(tmp_path / "step", max_shard_size="200KB")
    damage(tmp_path / "step")
    refusal = from_disk(trained, tmp_path / "step")
    assert (refusal.status_code, cause in refusal.json()["error"]["message"]) == (400, True)
    assert (serves(trained, tiny_model(0)), version(trained)) == (True, "old")


def test_an_adapter_stays_on_top_of_new_weights(trained, trainer, tmp_path):
    def adapted(seed):
        base = tiny_model(seed)
        torch.manual_seed(0)
        return get_peft_model(base, LoraConfig(target_modules=["q_proj"], init_lora_weights=False))

    adapted(0).save_pretrained(tmp_path)
    trainer.call("v1/load_lora_adapter", lora_name="a", lora_path=str(tmp_path)).raise_for_status()
    assert largest_gap(trained, adapted(0), model="a") < ADAPTER_TOLERANCE
    trainer.update(tensors(8))
    assert largest_gap(trained, adapted(8), model="a") < ADAPTER_TOLERANCE
    assert largest_gap(trained, tiny_model(8), model="a") > 10 * ADAPTER_TOLERANCE


def test_the_loss_of_the_receiver_is_told_and_changes_nothing(trained, trainer):
    trainer.call("start_weight_update")
    trainer.send(tensors(1))
    children = psutil.Process(trained.process.pid).children()
    [receiver] = [child for child in children if "engine_worker.receiver" in child.cmdline()]
    receiver.kill()
    assert error_of(trainer.call("finish_weight_update")) == (503, "weights_stale")
    assert "/init_weight_transfer_engine" in trainer.call("start_weight_update").text
    assert serves(trained, tiny_model(0))
    trainer.join().update(tensors(1))
    assert serves(trained, tiny_model(1))
