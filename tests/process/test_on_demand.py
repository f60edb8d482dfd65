"""Models that unload when idle, and take turns when they do not all fit."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anthropic
import openai
import psutil
import pytest

from bench.servers import SIMULATED
from bench.simulated import answer_to
from tests.support.asking import COMPLETIONS
from tests.support.batches import Batches, row
from tests.support.dialects import openai_client
from tests.support.on_demand import check_answer, config_of, states, text_of, until_states
from tests.support.readings import reading
from tests.support.reloading import failed_reload, kill_front, pids, reload, run_headrace
from tests.support.server import ECHO, wait_for

ONE_AT_A_TIME = "max-loaded-models = 1"


@pytest.fixture
def start(launch, tmp_path):
    def start_with(top="", *flags, engine=SIMULATED, env=None, **models):
        path = config_of(tmp_path, top, **models)
        return launch("--config", path, *flags, engine=engine, env=env).wait_until_ready()

    return start_with


def test_an_idle_model_gives_up_its_worker_and_stays_healthy_and_listed(start):
    server = start("idle-timeout = 1\nresume-timeout = 0.2", a="")
    for _ in range(2):
        until_states(server, a="unloaded")
        assert (server.workers, reading(server, "headrace_model_on_standby")) == ([], 1)
        health = server.http.get("/health")
        assert (health.status_code, health.json()["replicas"][0]["state"]) == (200, "unloaded")
        [card] = server.http.get("/v1/models").json()["data"]
        assert (card["id"], card["max_model_len"], server.workers) == ("a", 32_768, [])
        check_answer(server, "a", 150)  # it takes longer than the timeout
    assert server.replicas[0][1] == 0
    assert reading(server, "vllm:num_preemptions_total") == 0


@pytest.mark.parametrize("is_known", [True, False], ids=["loaded before", "never loaded"])
def test_a_stream_gets_comments_while_its_model_loads(start, tmp_path, is_known):
    (gate := tmp_path / "gate").touch()
    flags = ["--sse-keep-alive-interval", "0.1"]
    server = start(ONE_AT_A_TIME, *flags, engine=ECHO, a="", b=f'gate = "{gate}"')
    if is_known:
        for action in ("load", "unload"):
            server.http.post(f"/admin/models/b/{action}").raise_for_status()
    gate.unlink()
    chat = {"model": "b", "messages": [{"role": "user", "content": "hi"}], "stream": True}
    body = {"model": "b", "prompt": "hi", "max_tokens": 2, "stream": True}
    with (
        openai_client(server) as one,
        anthropic.Anthropic(base_url=server.url, api_key="-", max_retries=0) as other,
        server.http.stream("POST", COMPLETIONS, json=body) as reply,
    ):
        lines = filter(None, reply.iter_lines())
        assert [next(lines) for _ in range(3)] == [": keep-alive"] * 3
        wrong = chat | {"max_tokens": 5, "messages": [{"role": "user", "content": "a" * 10**6}]}
        refused = [c.create(**wrong) for c in (one.chat.completions, other.messages)]
        [_, waiting] = server.http.get("/status").json()["models"]
        assert (waiting["status"], bool(waiting["replicas"][0]["progress"])) == ("loading", True)
        gate.touch()
        *events, done = (line.removeprefix("data: ") for line in lines if line[0] != ":")
        assert (text_of(map(json.loads, events)), done) == ("hi", "[DONE]")
        for stream in refused:
            with pytest.raises((openai.APIError, anthropic.APIError), match=r"too long|context"):
                list(stream)


def test_a_chat_pauses_a_batch_and_the_batch_loses_nothing(start):
    server = start(f"{ONE_AT_A_TIME}\nmax-num-seqs = 4", chat="", bulk="")
    batches = Batches(server)
    batch = batches.start([row(n, 400, model="bulk") for n in range(4)])
    for _ in range(2):
        made = reading(server, "vllm:generation_tokens_total", model_name="bulk")
        wait_for(
            lambda made=made: (
                reading(server, "vllm:generation_tokens_total", model_name="bulk") > made
            )
        )
        check_answer(server, "chat")
        assert states(server) == {"chat": "loaded", "bulk": "unloaded"}
        assert batches.sdk.batches.retrieve(batch.id).request_counts.completed == 0
    lines = batches.lines(batches.end(batch).output_file_id)
    texts = {line["custom_id"]: line["response"]["body"]["choices"][0]["text"] for line in lines}
    assert texts == {str(n): answer_to(f"row {n}", 400) for n in range(4)}
    assert reading(server, "vllm:generation_tokens_total", model_name="bulk") == 1600


def test_an_interactive_stream_finishes_before_its_model_gives_way(start):
    server = start(ONE_AT_A_TIME, a="", b="")
    body = {"model": "a", "prompt": "a", "max_tokens": 400}
    with ThreadPoolExecutor() as clients, server.stream(COMPLETIONS, body) as chunks:
        other = clients.submit(check_answer, server, "b")
        until_states(server, a="unloading", b="unloaded")
        later = clients.submit(check_answer, server, "a")
        assert text_of(chunks) == answer_to("a", 400)
        other.result(), later.result()
    assert reading(server, "vllm:num_preemptions_total", model_name="a") == 0
    assert server.log.count("to make room for") == 2


def test_models_share_gpus_by_their_memory_fractions(start):
    share = "gpus = [{}]\ngpu-memory-utilization = {}".format
    models = {"a": share(0, 0.4), "b": share(0, 0.5), "c": share(0, 0.5), "d": share(1, 0.9)}
    server = start(env={"CUDA_VISIBLE_DEVICES": "0,1"}, **models)
    until_states(server, a="loaded", b="loaded", c="unloaded", d="loaded")
    check_answer(server, "a")
    check_answer(server, "c")
    assert states(server) == {"a": "loaded", "b": "unloaded", "c": "loaded", "d": "loaded"}


def test_a_reload_and_a_lost_front_leave_each_model_as_it_was(start, tmp_path):
    server = start(ONE_AT_A_TIME, a="", b="")
    check_answer(server, "b")
    before = pids(server)[1]
    assert reload(server)["models"]["kept"] == ["a", "b"]
    wait_for(lambda: len(server.fronts) == 1)
    kill_front(server)
    until_states(server, a="unloaded", b="loaded")
    assert pids(server)[1] == before
    assert server.http.get("/tokenizer_info", params={"model": "a"}).status_code == 200

    config_of(tmp_path, ONE_AT_A_TIME, a="", b="no-such-flag = 1")
    assert "--no-such-flag" in failed_reload(server)
    check_answer(server, "b")
    config_of(tmp_path, "max-loaded-models = 2", a="", b="max-num-seqs = 3")
    assert reload(server)["models"]["restarted"] == ["b"]
    check_answer(server, "a")
    until_states(server, a="loaded", b="loaded")
    config_of(tmp_path, ONE_AT_A_TIME, a="", b="max-num-seqs = 3")
    reload(server)
    wait_for(lambda: sorted(states(server).values()) == ["loaded", "unloaded"])


def test_a_reload_or_an_unload_during_the_first_load_leaves_the_model_usable(launch, tmp_path):
    for number, change in enumerate(["/admin/reload", "/admin/models/a/unload"]):
        gate = tmp_path / f"gate {number}"
        path = config_of(tmp_path, ONE_AT_A_TIME, a=f'gate = "{gate}"')
        server = launch("--config", path).wait_until_listening()
        config_of(tmp_path, ONE_AT_A_TIME, a="")
        server.http.post(change).raise_for_status()
        gate.touch()
        assert server.http.post(COMPLETIONS, json={"prompt": "a", "max_tokens": 1}).is_success


def test_a_request_that_waits_for_an_unknown_model_has_the_queues_limits(start, tmp_path):
    top = f"{ONE_AT_A_TIME}\nmax-num-queued-reqs = 1"
    server = start(top, engine=ECHO, a="", b=f'gate = "{tmp_path}/shut"')
    body = {"model": "b", "prompt": "hi", "max_tokens": 1}

    def code(**options):
        return server.http.post(COMPLETIONS, json=body | options).json()["error"]["code"]

    with server.send_raw(COMPLETIONS, body):
        until_states(server, a="unloaded", b="loading")
        assert code() == "queue_full"
    wait_for(lambda: code(queue_timeout=0.1) == "queue_timeout")
    assert server.http.post(COMPLETIONS, json=body | {"model": "a"}).status_code == 200


def test_a_model_that_fails_to_load_frees_its_room_and_can_be_tried_again(start, tmp_path):
    (broken := tmp_path / "broken").touch()
    server = start(ONE_AT_A_TIME, engine=ECHO, a="", b=f'fail-if = "{broken}"')

    def status(model):
        body = {"model": model, "prompt": "hi", "max_tokens": 1}
        return server.http.post(COMPLETIONS, json=body).status_code

    assert (status("b"), status("a"), states(server)["b"]) == (503, 200, "failed")
    assert "the weights are gone" in run_headrace("models", "load", "b", "--url", server.url).stderr
    broken.unlink()
    run_headrace("models", "load", "b", "--url", server.url, check=True)
    assert (states(server), status("b")) == ({"a": "unloaded", "b": "loaded"}, 200)


def test_loads_and_unloads_leave_no_descriptor_process_or_folder(start):
    server = start(a="")
    root, front = psutil.Process(server.process.pid), server.front

    def held():
        [folder] = {
            c.laddr.rpartition("/")[0] for c in root.net_connections("unix") if "control" in c.laddr
        }
        entries = len(list(Path(folder).iterdir()))
        return root.num_fds(), front.num_fds(), len(root.children(recursive=True)), entries

    def cycle():
        server.http.post("/admin/models/a/unload").raise_for_status()
        check_answer(server, "a", 1)

    cycle()
    before = held()
    for _ in range(10):
        cycle()
    wait_for(lambda: all(now <= then for now, then in zip(held(), before, strict=True)), 10)


@pytest.mark.parametrize("flag", ["--idle-timeout", "--max-loaded-models"])
def test_a_trainers_model_is_never_unloaded(flag):
    refused = run_headrace("serve", "m", "--enable-rl", flag, "1", "--dry-run")
    assert "cannot be unloaded" in refused.stderr
