"""Workers on other machines, which come, go, and lose touch."""

import json
import shutil
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import httpx
import msgspec
import pytest

from gateway.workers.keys import make_keys, read_key, write_keys
from shared.control import CONTROL_VERSION
from shared.errors import StartError
from tests.support.asking import COMPLETIONS, ask, ask_whole, refusal
from tests.support.interrupting import are_whole, ask_through, questions
from tests.support.namespaces import machine
from tests.support.readings import reading
from tests.support.relay import Relay
from tests.support.remote import wait_for_states
from tests.support.server import Command, is_gone, wait_for
from tests.support.smollm import MODEL

HEADRACE = Path(sys.executable).with_name("headrace")
PAIR = ("ready", "ready")


def test_a_front_stays_up_without_workers(spread):
    front = spread.front("--max-prompt-tokens", "9", "--max-num-seqs", "3")
    assert (front.http.get("/live").status_code, front.workers) == (200, [])
    assert refusal(front, 503)["message"] == "No worker is ready yet."
    worker = spread.worker("--replicas", "2", "--max-num-seqs", "5")
    wait_for_states(front, *PAIR)
    assert ask(front, max_tokens=5).only.text == "Hello"
    assert refusal(front, 400, prompt="a" * 10)["code"] == "prompt_too_long"
    [model] = front.http.get("/status").json()["models"]
    assert [(r["host"], r["slots"]) for r in model["replicas"]] == [(socket.gethostname(), 5)] * 2

    engines = worker.workers
    worker.process.terminate()
    assert (worker.process.wait(20), all(map(is_gone, engines))) == (0, True)
    wait_for_states(front)
    assert front.http.get("/health").status_code == 503
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(ask_whole, front, max_tokens=5)
        spread.worker()
    assert waiting.result().only.text == "Hello"


@pytest.mark.parametrize(
    ("fault", "news"),
    [(signal.SIGTERM, "has left"), (signal.SIGKILL, "is lost"), (signal.SIGSTOP, "is lost")],
)
def test_a_worker_that_goes_loses_no_stream(spread, fault, news):
    front = spread.front("--link-timeout", "1", "--replicas", "1")
    worker = spread.worker()
    wait_for_states(front, *PAIR)
    family = worker.workers
    assert are_whole(ask_through(lambda: worker.process.send_signal(fault), front, questions(8)))
    front.wait_for_log(f"{news}, with 4 jobs")
    worker.process.kill()
    wait_for(lambda: all(map(is_gone, family)))


def test_a_worker_replaces_its_own_engine_and_the_front_finds_the_poison(spread):
    front = spread.front("--step-seconds", "0.002")
    worker = spread.worker()
    wait_for_states(front, "ready")
    assert are_whole(ask_through(worker.worker.kill, front, questions(4)))
    assert front.replicas == [("ready", 1)]
    assert refusal(front, 422, prompt="fault in step")["code"] == "poison_request"
    assert ask(front, max_tokens=5).only.text == "Hello"


def test_a_stuck_engine_shows_in_the_fronts_health(spread):
    front = spread.front("--stall-timeout", "3")
    worker = spread.worker()
    wait_for_states(front, "ready")
    worker.worker.suspend()
    wait_for_states(front, "stalled")
    assert front.http.get("/health").status_code == 503
    wait_for(lambda: front.replicas == [("ready", 1)])


def test_what_a_worker_made_while_out_of_touch_is_dropped(spread):
    """It is the only one, so the same jobs return to the engine that still has their old selves."""
    front = spread.front("--link-timeout", "1", "--step-seconds", "0.005")
    with Relay(spread.port) as relay:
        worker = spread.worker("--connect", f"127.0.0.1:{relay.port}")
        wait_for_states(front, "ready")
        engine = worker.worker

        def partition():
            relay.flowing.clear()
            wait_for_states(front)
            relay.flowing.set()

        assert are_whole(ask_through(partition, front, questions(8)))
        # On a busy machine, so short a timeout can pass a second time.
        assert reading(front, "headrace_resumes_total") >= 8
        assert worker.worker == engine
        assert "Traceback" not in front.log + worker.log


def test_a_link_that_keeps_breaking_blames_no_request(spread, tmp_path):
    front = spread.front("--step-seconds", "0.01")
    spread.worker("--gate", tmp_path / "never")  # a suspect would wait for this spare
    with Relay(spread.port) as relay:
        spread.worker("--connect", f"127.0.0.1:{relay.port}")
        wait_for_states(front, "ready", "loading")
        with front.send_raw(COMPLETIONS, {"prompt": "never scheduled"}) as client:
            for _ in range(4):
                wait_for(lambda: reading(front, "vllm:num_requests_running") == 1)
                joins = front.log.count("is ready\n")
                relay.cut()
                wait_for(lambda joins=joins: front.log.count("is ready\n") > joins)
            client.setblocking(False)
            with pytest.raises(BlockingIOError):
                client.recv(1)
    assert reading(front, "headrace_resumes_total") >= 4


def test_a_request_that_kills_whole_workers_is_still_found(spread):
    front = spread.front()
    with ThreadPoolExecutor() as threads:
        worker = spread.worker()
        wait_for_states(front, "ready")
        result = threads.submit(refusal, front, 422, prompt="never scheduled")
        for _ in range(3):
            wait_for(lambda: reading(front, "vllm:num_requests_running") == 1)
            worker.process.kill()
            wait_for_states(front)
            worker = spread.worker()
            wait_for_states(front, "ready")
        assert result.result(60)["code"] == "poison_request"


def test_a_worker_that_is_stuck_on_a_sound_link_loses_its_jobs_and_returns(spread):
    front = spread.front("--stall-timeout", "2", "--replicas", "1")
    stall = "import signal, time; signal.signal(signal.SIGUSR1, lambda *_: time.sleep(8))"
    command = [sys.executable, "-c", f"{stall}; from gateway.cli.main import main; main()"]
    worker = spread.worker(command=command)
    wait_for_states(front, *PAIR)
    stick = partial(worker.process.send_signal, signal.SIGUSR1)
    assert are_whole(ask_through(stick, front, questions(8)))
    front.wait_for_log("is lost, with 4 jobs")
    wait_for_states(front, *PAIR)


@pytest.mark.own_network
@pytest.mark.needs("ip", "unshare", "nsenter")
def test_cutting_a_real_link_under_load_loses_no_stream(spread):
    spread.address = "tcp://0.0.0.0:0"
    front = spread.front("--link-timeout", "2", "--step-seconds", "0.01")
    with machine(1) as first, machine(2) as second:
        for host in (first, second):
            address = f"{host.gateway}:{spread.port}"
            spread.worker("--connect", address, command=[*host.enter, HEADRACE])
        wait_for_states(front, *PAIR)

        def cut_each_in_turn():
            for host in (first, second):
                host.unplug()
                wait_for_states(front, "ready")
                host.plug_in()
                wait_for_states(front, *PAIR)

        assert are_whole(ask_through(cut_each_in_turn, front, questions(48, 2000)), 2000)
        assert reading(front, "headrace_resumes_total") == 24 + 48
        assert front.replicas == [("ready", 0)] * 2


def test_a_worker_finds_a_restarted_front_and_loads_again_only_for_new_settings(spread):
    front = spread.front()
    with Relay(spread.port) as proxy:  # it hangs up while there is no front, as for a wrong key
        worker = spread.worker("--connect", f"127.0.0.1:{proxy.port}")
        wait_for_states(front, "ready")
        engine = worker.worker
        with front.send_raw(COMPLETIONS, {"prompt": "slow to stage", "max_tokens": 900_000}):
            wait_for(lambda: reading(front, "vllm:prompt_tokens_total"))
            front.process.kill()
        worker.wait_for_log("something else answers there")
        time.sleep(2)
        front = spread.front().wait_until_ready()
        assert (ask(front, max_tokens=5).only.text, worker.worker) == ("Hello", engine)

        front.process.kill()
        front.process.wait()
        front = spread.front("--max-prompt-tokens", "2").wait_until_ready()
        assert (refusal(front, 400)["code"], is_gone(engine)) == ("prompt_too_long", True)


def test_a_worker_waits_for_its_front_and_says_so_on_its_port(spread):
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("", 0)) as other:
        spread.address, port = f"tcp://127.0.0.1:{one.getsockname()[1]}", other.getsockname()[1]
    spread.worker("--port", port).wait_for_log("Waiting for a front")
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as probe:
        assert [probe.get(path).status_code for path in ("/live", "/health")] == [200, 503]
        spread.front().wait_until_ready()
        assert probe.get("/health").status_code == 200


def test_a_restart_reaches_the_workers_and_old_weights_finish_their_answers(spread, tmp_path):
    (folder := tmp_path / "model").mkdir()
    (folder / "model.safetensors").write_bytes(b"old")
    front = spread.front("--step-seconds", "0.003")
    spread.worker("--served-model-name", "echo", "--fail-if", tmp_path / "bad", model=folder)
    wait_for_states(front, "ready")

    def restart():
        (folder / "model.safetensors").write_bytes(b"new")
        assert front.http.post("/admin/restart").status_code == 200

    assert are_whole(ask_through(restart, front, questions(4)))
    assert (front.replicas, reading(front, "headrace_resumes_total")) == ([("ready", 1)], 0)
    (tmp_path / "bad").touch()
    assert "the weights are gone" in front.http.post("/admin/restart").json()["error"]["message"]


def test_a_restart_passes_over_a_worker_that_leaves(spread, tmp_path):
    (gate := tmp_path / "gate").touch()
    front, leaving = spread.front(), spread.worker("--gate", gate)
    wait_for_states(front, "ready")
    spread.worker("--served-model-name", "echo", model=gate.rename(tmp_path / "other.bin"))
    wait_for_states(front, *PAIR)
    front.wait_for_log("whose weights differ")
    with ThreadPoolExecutor() as threads:
        restart = threads.submit(front.http.post, "/admin/restart")
        wait_for(lambda: len(leaving.workers) == 2)
        leaving.process.terminate()
    assert restart.result().status_code == 200
    wait_for(lambda: front.replicas == [("ready", 1)])


@pytest.mark.parametrize("copied", [True, False])
def test_a_stream_goes_on_only_in_a_copy_of_the_same_weights(spread, tmp_path, copied):
    (first := tmp_path / "first").mkdir()
    (first / "model.safetensors").write_bytes(bytes(10_000))
    second = shutil.copytree(first, tmp_path / "second", copy_function=shutil.copy)
    if not copied:
        (second / "model.safetensors").write_bytes(b"x" * 10_000)
    front = spread.front()
    worker = spread.worker("--served-model-name", "echo", model=first)
    wait_for_states(front, "ready")
    with front.stream(COMPLETIONS, {"prompt": "abc", "max_tokens": 3000}) as events:
        next(events)
        worker.process.terminate()
        spread.worker("--served-model-name", "echo", model=second)
        last = list(events)[-1]
    assert last == "[DONE]" if copied else last["error"]["code"] == "weights_changed"


def test_each_worker_serves_its_own_of_several_models(spread, tmp_path):
    (config := tmp_path / "a.toml").write_text('[[models]]\nmodel="a"\n[[models]]\nmodel="b"')
    front = spread.front("--config", config, model=None)
    spread.worker(model="b")
    wait_for_states(front, "ready")
    assert ask(front, model="b", max_tokens=5).only.text == "Hello"
    assert refusal(front, 503, model="a")["code"] == "model_loading"


@pytest.mark.parametrize("wrong", ["secret", "peer"])
def test_a_wrong_key_is_refused(spread, wrong):
    front, key = spread.front(), json.loads(spread.worker_key.read_text())
    spread.worker_key.write_text(json.dumps(key | {wrong: getattr(make_keys()[1], wrong)}))
    assert "--link-key does not go with the front's" in spread.worker().fatal_error()
    front.wait_for_log("A worker was refused: its --link-key")
    assert (front.replicas, "Welcoming" in front.log) == ([], False)


def test_a_wrong_model_protocol_or_engine_is_refused_with_the_reason(spread):
    front = spread.front(engine="bench.simulated:SimulatedEngine")
    assert "'other', and the front serves 'echo'" in spread.worker(model="other").fatal_error()
    later = "import shared.control as c; c.CONTROL_VERSION = 99; from gateway.cli.main import main"
    worker = spread.worker(command=[sys.executable, "-c", f"{later}; exit(main())"])
    assert f"speaks protocol 99, and the front {CONTROL_VERSION}" in worker.fatal_error()
    assert "--no-such-flag" in spread.worker("--no-such-flag").fatal_error()
    front.wait_for_log("No engine can start in .*--no-such-flag")
    first = spread.worker()
    wait_for_states(front, "ready")
    first.process.terminate()  # requests that wait may have been accepted for its context
    short = spread.worker("--max-model-len", "100")
    assert "max_model_len is 100, and the server's is 32768" in short.fatal_error()
    wait_for(lambda: front.log.count("A worker was refused") == 3)


def test_no_prompt_crosses_the_link_in_the_clear(spread, monkeypatch):
    front, seen, send = spread.front(), [], socket.socket.sendall
    monkeypatch.setattr(
        socket.socket, "sendall", lambda s, data: seen.append(data) or send(s, data)
    )
    with Relay(spread.port) as relay:
        spread.worker("--connect", f"127.0.0.1:{relay.port}")
        wait_for_states(front, "ready")
        assert ask(front, prompt="hush-hush", max_tokens=9).only.text == "hush-hush"
    assert (b"MESSAGE" in b"".join(seen), b"hush" in b"".join(seen)) == (True, False)


def test_the_key_command(tmp_path):
    subprocess.run([HEADRACE, "link-keys", tmp_path / "new"], check=True)
    front, worker = sorted((tmp_path / "new").iterdir())
    assert {front.stat().st_mode & 0o777, worker.stat().st_mode & 0o777} == {0o600}
    key = read_key(front, "front")
    assert key.secret not in worker.read_text() + repr(key)
    with pytest.raises(StartError, match="exists"):
        write_keys(front.parent)
    front.write_bytes(b"\xef\xbb\xbf" + msgspec.json.format(front.read_bytes()) + b"\r\n")
    assert read_key(front, "front") == key
    with Command("worker", "m", "--connect", "localhost:1", "--link-key", front) as swapped:
        assert "is for a front: use worker.key" in swapped.fatal_error()
    front.write_text(front.read_text()[:-20])
    with pytest.raises(StartError, match="not a file from `headrace link-keys`"):
        read_key(front, "front")


def test_a_real_model_answers_alike_through_a_break(spread):
    engine = "portable"  # the link is the same for each
    front = spread.front("--dtype", "float32", model=MODEL, engine=None)
    asked = [{"prompt": "Once upon a time", "max_tokens": 40, "seed": 3, "temperature": 1}]
    with Relay(spread.port) as relay:
        flags = ["--connect", f"127.0.0.1:{relay.port}", "--engine", engine]
        spread.worker(*flags, model=MODEL, engine=engine)
        front.wait_until_ready()
        [whole], [broken] = (ask_through(fault, front, asked) for fault in (None, relay.cut))
    assert (broken.only.text, reading(front, "headrace_resumes_total")) == (whole.only.text, 1)
