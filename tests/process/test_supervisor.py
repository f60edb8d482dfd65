"""Workers that die, stall, poison each other or cannot start."""

import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.asking import COMPLETIONS, ask, ask_whole, refusal
from tests.support.echo_engine import LONG_TO_READ
from tests.support.interrupting import are_whole, ask_through, questions
from tests.support.server import is_gone, wait_for

ENDLESS = {"prompt": "abc", "max_tokens": 900_000}


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGTERM, signal.SIGSEGV, signal.SIGSTOP])
def test_a_worker_is_replaced_after_its_whole_family_is_gone(launch, fault):
    server = launch("echo", "--child", "--child", "--stall-timeout", "2").wait_until_ready()
    ask(server, max_tokens=1)
    family = [server.worker, *server.worker.children()]
    assert are_whole(ask_through(lambda: family[0].send_signal(fault), server, questions(4)))
    assert (len(family), all(map(is_gone, family))) == (4, True)
    assert server.replicas == [("ready", 1)]
    assert not server.worker.net_connections("tcp")  # or it could keep the port from a new front


def test_new_requests_wait_out_a_restart_while_health_says_so(launch, tmp_path):
    (gate := tmp_path / "gate").touch()
    server = launch("echo", "--gate", str(gate)).wait_until_ready()
    gate.unlink()
    server.worker.kill()
    wait_for(lambda: server.replicas == [("restarting", 0)])
    assert server.http.get("/health").status_code == 503
    with ThreadPoolExecutor() as threads:
        answer = threads.submit(ask_whole, server, max_tokens=5)
        tokens = threads.submit(server.http.post, "/tokenize", json={"prompt": "hi"})
        with pytest.raises(TimeoutError):
            answer.result(0.5)
        gate.touch()
    assert (answer.result().only.text, tokens.result().json()["count"]) == ("Hello", 2)


def test_the_wait_has_a_limit_and_the_server_outlives_it(launch, tmp_path):
    (gate := tmp_path / "gate").touch()
    server = launch("echo", "--gate", str(gate), "--resume-timeout", "1").wait_until_ready()
    gate.unlink()
    with server.stream(COMPLETIONS, ENDLESS) as events:
        server.worker.kill()
        assert list(events)[-1]["error"]["code"] == "engine_lost"
    assert "within 1 s" in refusal(server, 503)["message"]
    gate.touch()
    wait_for(lambda: server.replicas == [("ready", 1)])
    assert ask(server, max_tokens=5).only.text == "Hello"


def test_a_worker_that_cannot_return_ends_the_server(launch, tmp_path):
    server = launch("echo", "--fail-if", str(tmp_path / "broken")).wait_until_ready()
    (tmp_path / "broken").touch()
    with server.stream(COMPLETIONS, ENDLESS) as events:
        server.worker.kill()
        assert list(events)[-1]["error"]["code"] == "engine_lost"
    assert "headrace: error: cannot load 'echo': the weights are gone." in server.fatal_error()
    assert server.log.count("will try again") == 4


def test_an_engine_that_fails_on_anything_never_gets_a_request_to_blame(launch):
    assert "on purpose" in launch("echo", "--cannot-step").fatal_error()


def test_a_replica_that_cannot_start_leaves_the_others_serving(launch):
    flags = ["--replicas", "3", "--fail-on-gpu", "5"]
    server = launch("echo", *flags, env={"CUDA_VISIBLE_DEVICES": "4,5,6"}).wait_until_ready()
    wait_for(lambda: server.replicas == [("ready", 0), ("failed", 0), ("ready", 0)])
    server.wait_for_log("Replica 1 has given up: cannot load")
    assert {worker.environ()["CUDA_VISIBLE_DEVICES"] for worker in server.workers} == {"4", "6"}
    assert ask(server, max_tokens=5).only.text == "Hello"


def test_a_dead_replicas_jobs_do_not_wait_for_its_return(launch, tmp_path):
    (gate := tmp_path / "gate").touch()
    server = launch("echo", "--replicas", "2", "--gate", str(gate)).wait_until_ready()
    wait_for(lambda: server.replicas == [("ready", 0)] * 2)
    gate.unlink()
    assert are_whole(ask_through(server.workers[0].kill, server, questions(8)))
    server.wait_for_log("with 4 jobs")
    assert sorted(server.replicas) == [("ready", 0), ("restarting", 0)]
    assert server.http.get("/health").status_code == 200


@pytest.mark.parametrize("state", ["frozen", "stuck"])
def test_health_fails_before_a_stalled_worker_is_replaced(launch, state):
    server = launch("echo", "--stall-timeout", "6").wait_until_ready()
    if state == "frozen":
        server.worker.suspend()
    with server.send_raw(COMPLETIONS, {"prompt": "stuck in step"}):
        wait_for(lambda: server.replicas == [("stalled", 0)])
    response = server.http.get("/health")
    assert (response.status_code, response.json()["error"]["code"]) == (503, "engine_stalled")
    wait_for(lambda: server.replicas == [("ready", 1)])
    assert ("echo_engine.py" in server.log) == (state == "stuck")


def test_a_worker_that_is_frozen_while_it_loads_is_replaced(launch, tmp_path):
    (gate := tmp_path / "gate").touch()
    server = launch("echo", "--gate", str(gate), "--stall-timeout", "1").wait_until_ready()
    gate.unlink()
    (first := server.worker).kill()
    second = wait_for(lambda: set(server.workers) - {first}).pop()
    wait_for(
        lambda: "engine_worker" in second.cmdline()
    )  # until then, the supervisor waits in its fork
    second.suspend()
    gate.touch()
    assert ask(server, max_tokens=5).only.text == "Hello"


def test_loading_reading_compiling_idling_and_a_paused_front_are_no_stalls(launch, tmp_path):
    gate = tmp_path / "gate"
    server = launch("echo", "--gate", str(gate), "--stall-timeout", "1.5").wait_until_listening()
    supervisor, front = psutil.Process(server.process.pid), server.front

    def pause():
        with pytest.raises(psutil.TimeoutExpired):
            front.wait(3)

    pause()
    gate.touch()
    server.wait_until_ready()
    for prompt in (LONG_TO_READ, "compile"):
        assert ask_whole(server, prompt=prompt, max_tokens=1).only.text == prompt[0]
    pause()
    for process in (supervisor, front):
        process.suspend()
        pause()
        process.resume()
    assert ask(server, max_tokens=5).only.text == "Hello"
    assert (server.replicas, server.front) == ([("ready", 0)], front)


@pytest.mark.parametrize("poison", ["fault in step", "crash in prepare", "stuck in step"])
def test_a_poison_request_among_63_fails_alone(launch, poison):
    server = launch("echo", "--stall-timeout", "2", "--step-seconds", "0.004").wait_until_ready()
    errors = []

    def send_poison():
        errors.append(server.http.post(COMPLETIONS, json={"prompt": poison}))

    assert are_whole(ask_through(send_poison, server, questions(63)))
    assert (errors[0].status_code, errors[0].json()["error"]["code"]) == (422, "poison_request")
    wait_for(lambda: server.replicas[0][0] == "ready")  # the streams may end before its last crash
    [(_, restarts)] = server.replicas
    assert restarts <= 8
    assert refusal(server, 422, prompt=poison, temperature=None)["code"] == "poison_request"
    assert server.replicas == [("ready", restarts)]


@pytest.mark.parametrize("poison", ["spin", "never scheduled", "slow to prepare"])
def test_other_ways_to_stall_are_found_too(launch, poison):
    server = launch("echo", "--stall-timeout", "1").wait_until_ready()
    assert server.http.post(COMPLETIONS, json={"prompt": poison}).status_code == 422
    assert ask(server, max_tokens=5).only.text == "Hello"
