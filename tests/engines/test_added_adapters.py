"""Adapters that are loaded while the server runs, on each real engine."""

import copy
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from tests.support.adapters import (
    PROMPT,
    answered_by,
    load_adapter,
    save_adapter,
    unload_adapter,
    whose,
)
from tests.support.asking import COMPLETIONS
from tests.support.batches import Batches, row
from tests.support.reloading import pids, reload
from tests.support.remote import wait_for_states
from tests.support.server import Server, wait_for

FLAGS = ["--served-model-name", "base", "--enable-lora", "--max-lora-rank", "16"]


def flags_for(engine, *more):
    return [*FLAGS, "--dtype", "float16" if engine == "vllm" else "float32", *more]


@pytest.fixture(scope="module")
def adapted(engine, on_locked_vllm, tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    models = {"base": tiny.model, "fixed": save_adapter(tiny.model, folder / "fixed", 9)}
    flags = flags_for(engine, "--lora-modules", f"fixed={folder}/fixed", "--max-loras", "2")
    with Server(tiny.folder, *flags, "--state-dir", folder, **on_locked_vllm) as server:
        server.models, server.folder = models, folder
        yield server.wait_until_ready()


def test_adapters_and_their_base_run_side_by_side(adapted, tiny, tmp_path):
    models = dict(adapted.models)
    for seed, (name, modules) in enumerate({"a.b": ["o_proj"], "c": "all-linear"}.items()):
        models[name] = save_adapter(tiny.model, tmp_path / name, seed, target_modules=modules)
        assert "added successfully" in load_adapter(adapted, name, tmp_path / name).text
    with ThreadPoolExecutor() as clients:
        found = clients.map(lambda name: answered_by(adapted, models, name), models)
        assert list(found) == [[name] for name in models]
    assert adapted.http.get("/v1/models/c").json()["parent"] == "base"
    assert Batches(adapted).run([row(1, model="c")]).request_counts.completed == 1
    for name in ("a.b", "c"):
        assert [unload_adapter(adapted, name).status_code for _ in range(2)] == [200, 404]
        assert (
            adapted.http.post(COMPLETIONS, json={"model": name, "prompt": "a"}).status_code == 404
        )
    assert answered_by(adapted, models, "base") == ["base"]
    wait_for(lambda: not any((adapted.folder / "models/adapters").iterdir()))


def test_a_replaced_adapter_lets_its_requests_finish_and_leaves_no_cache(
    adapted, engine, tiny, tmp_path
):
    models = {"old": save_adapter(tiny.model, tmp_path, 1)}
    load_adapter(adapted, "policy", tmp_path).raise_for_status()
    assert answered_by(adapted, models, "policy") == ["old"]
    length = 60 if engine == "vllm" else 1500
    body = {"model": "policy", "prompt": PROMPT, "max_tokens": length, "ignore_eos": True}
    with adapted.stream(COMPLETIONS, body | {"logprobs": 0, "return_token_ids": True}) as chunks:
        models["new"] = save_adapter(tiny.model, tmp_path, 2)
        assert "load_inplace" in load_adapter(adapted, "policy", tmp_path).text
        load_adapter(adapted, "policy", tmp_path, load_inplace=True).raise_for_status()
        assert adapted.http.get("/status").json()["models"][0]["interactive"]["started"] == 1
        assert answered_by(adapted, models, "policy") == ["new"]
        choices = [chunk["choices"][0] for chunk in chunks if chunk != "[DONE]"]
    ids = [token for choice in choices for token in choice["token_ids"]]
    logprobs = [value for choice in choices for value in choice["logprobs"]["token_logprobs"]]
    assert whose(models, PROMPT + ids, logprobs) == ["old"]
    unload_adapter(adapted, "policy").raise_for_status()


def test_an_adapter_that_does_not_fit_is_refused_and_changes_nothing(adapted, tiny, tmp_path):
    models = adapted.models | {"kept": save_adapter(tiny.model, tmp_path / "kept", 3)}
    load_adapter(adapted, "kept", tmp_path / "kept").raise_for_status()
    save_adapter(tiny.model, tmp_path / "wide", 0, r=32)
    save_adapter(tiny.model, tmp_path / "whole", 0, modules_to_save=["norm"])
    deep = {"num_hidden_layers": 3, "layer_types": ["full_attention"] * 3}
    for name, changes in {"small": {"hidden_size": 24}, "deep": deep}.items():
        (config := copy.deepcopy(tiny.model.config)).update(changes)
        save_adapter(type(tiny.model)(config), tmp_path / name, 0)
    (shutil.copytree(tmp_path / "kept", tmp_path / "cut") / "adapter_model.safetensors").write_text(
        ""
    )
    before = pids(adapted)
    for name, cause in {
        **{"wide": "rank", "whole": "modules_to_save", "small": "another model", "cut": "header"},
        **{"deep": "another model", "missing": "no folder", "": "needs both"},
    }.items():
        reply = load_adapter(adapted, "kept", tmp_path / name, load_inplace=True)
        assert (reply.status_code, cause in reply.text) == (400, True), reply.text
    assert load_adapter(adapted, "base", tmp_path / "kept").status_code == 400
    assert load_adapter(adapted, "fixed", tmp_path / "kept", load_inplace=True).status_code == 409
    assert unload_adapter(adapted, "fixed").status_code == 409
    assert [answered_by(adapted, models, name) for name in models] == [[name] for name in models]
    assert pids(adapted) == before
    unload_adapter(adapted, "kept").raise_for_status()


def test_an_adapter_holds_on_every_replica_after_a_kill_a_reload_and_a_restart(
    launch, engine, on_locked_vllm, tiny, tmp_path
):
    def start(replicas):
        flags = flags_for(engine, "--replicas", replicas, "--state-dir", tmp_path)
        server = launch(tiny.folder, *flags, **on_locked_vllm).wait_until_ready()
        wait_for(lambda: server.replicas == [("ready", 0)] * replicas, 300)
        return server

    models = {"base": tiny.model, "tuned": save_adapter(tiny.model, tmp_path / "tuned", 0)}
    server = start(2)
    load_adapter(server, "tuned", tmp_path / "tuned").raise_for_status()
    shutil.rmtree(tmp_path / "tuned")
    assert answered_by(server, models, "tuned") == ["tuned"]  # from the first, as both are idle
    first, second = map(psutil.Process, pids(server)[1]["base"])
    first.kill()
    assert answered_by(server, models, "tuned") == ["tuned"]
    wait_for(lambda: server.replicas == [("ready", 1), ("ready", 0)], 300)
    second.suspend()  # so that only the successor can answer
    wait_for(lambda: server.replicas[1][0] == "stalled")
    assert answered_by(server, models, "tuned") == ["tuned"]
    second.resume()
    reload(server)
    assert answered_by(server, models, "tuned") == ["tuned"]
    server.process.terminate()
    server.process.wait()
    assert answered_by(start(1), models, "tuned") == ["tuned"]


def test_many_loads_and_unloads_leave_nothing_behind(adapted, tiny, tmp_path):
    worker = adapted.worker
    [folder] = {
        Path(c.laddr).parent.parent for c in worker.net_connections("unix") if "commands" in c.laddr
    }

    def cycle(seed):
        save_adapter(tiny.model, tmp_path, seed, r=16, target_modules="all-linear")
        load_adapter(adapted, "passing", tmp_path).raise_for_status()
        unload_adapter(adapted, "passing").raise_for_status()

    def in_use():
        family = worker, *worker.children()  # vLLM's core is a child
        return sum(p.num_fds() for p in family), sum(p.memory_info().rss for p in family)

    cycle(0)
    descriptors, memory = in_use()
    for seed in range(1, 101):
        cycle(seed)
    wait_for(lambda: len(list(folder.glob("worker-*/*"))) == 1)  # the config's
    wait_for(lambda: not any((adapted.folder / "models/adapters").iterdir()))
    size = (tmp_path / "adapter_model.safetensors").stat().st_size
    assert in_use()[0] == descriptors
    assert in_use()[1] - memory < 25 * size


def test_an_adapter_reaches_another_machine_and_never_runs_with_other_files(spread, tiny, tmp_path):
    models = {"base": tiny.model, "tuned": save_adapter(tiny.model, tmp_path / "tuned", 0)}
    front = spread.front(*FLAGS, "--state-dir", tmp_path, model=tiny.folder, engine="portable")
    node = spread.worker(model=tiny.folder, engine="portable")
    wait_for_states(front, "ready", seconds=300)
    load_adapter(front, "tuned", tmp_path / "tuned").raise_for_status()
    assert answered_by(front, models, "tuned") == ["tuned"]

    shutil.rmtree(tmp_path / "models/adapters")  # another machine could not see the front's copy
    models["later"] = save_adapter(tiny.model, tmp_path / "tuned", 1)
    assert answered_by(front, models, "tuned") == ["tuned"]
    node.worker.kill()
    refused = front.http.post(COMPLETIONS, json={"model": "tuned", "prompt": "a"})
    assert (refused.status_code, "Load it again" in refused.text) == (503, True)
    load_adapter(front, "tuned", tmp_path / "tuned", load_inplace=True).raise_for_status()
    assert answered_by(front, models, "tuned") == ["later"]
