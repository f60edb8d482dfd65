"""SIGTERM, SIGHUP and /admin/restart."""

import contextlib
import signal

import httpx
import psutil
import pytest

from tests.support.asking import COMPLETIONS, ask, refusal
from tests.support.interrupting import ask_through
from tests.support.server import is_gone, wait_for

ENDLESS = {"prompt": "abc", "max_tokens": 900_000}
LONG = {"prompt": "ab", "max_tokens": 2000}


def texts(answers):
    return {answer.only.text for answer in answers}


@pytest.mark.parametrize("worker_dies", [False, True])
def test_sigterm_lets_running_and_queued_work_finish(launch, worker_dies):
    server = launch("echo", "--shutdown-timeout", "100", "--max-num-seqs", "2").wait_until_ready()

    def stop():
        server.process.terminate()
        wait_for(lambda: server.http.get("/health").status_code == 503)
        assert refusal(server, 503)["code"] == "shutting_down"
        if worker_dies:
            server.worker.kill()

    with server.stream(COMPLETIONS, {**LONG, "n": 5}) as events:  # one waits in the queue
        stop()
        *chunks, last = events
    assert (sum(len(chunk["choices"][0]["text"]) for chunk in chunks), last) == (10_000, "[DONE]")
    assert server.process.wait(20) == 0


@pytest.mark.parametrize(("timeout", "signals"), [("1", 1), ("1000", 2)])
def test_at_the_timeout_or_a_second_signal_every_client_hears(launch, timeout, signals):
    flags = ["--max-num-seqs", "3", "--child", "--shutdown-timeout", timeout]
    server = launch("echo", *flags).wait_until_ready()
    family = psutil.Process(server.process.pid).children(recursive=True)
    with contextlib.ExitStack() as stack:
        whole = stack.enter_context(server.send_raw(COMPLETIONS, ENDLESS))
        # These run, wait in the engine and wait in the queue.
        streams = [stack.enter_context(server.stream(COMPLETIONS, ENDLESS)) for _ in range(9)]
        for _ in range(signals):
            server.process.terminate()
            wait_for(lambda: "Stopping" in server.log)
        assert {list(events)[-1]["error"]["code"] for events in streams} == {"shutting_down"}
        assert whole.recv(100).startswith(b"HTTP/1.1 503")
    assert server.process.wait(20) == 0
    assert all(map(is_gone, family))
    assert "Traceback" not in server.log


def test_sigterm_while_the_model_loads(launch, tmp_path):
    server = launch("echo", "--gate", str(tmp_path / "never")).wait_until_listening()
    [worker] = wait_for(lambda: server.workers)
    server.process.send_signal(signal.SIGHUP)
    server.process.terminate()
    assert (server.process.wait(20), is_gone(worker)) == (0, True)


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize("device", [[], ["--on-accelerator"]], ids=["cpu", "accelerator"])
def test_sighup_replaces_one_worker_at_a_time_and_drops_nothing(launch, replicas, device):
    server = launch("echo", "--replicas", str(replicas), *device).wait_until_ready()
    wait_for(lambda: server.replicas == [("ready", 0)] * replicas)
    old, counts = server.workers, set()

    def is_done():
        # A slow listing can miss the new worker at its start, and the old one at its end.
        counts.add(max(sum(not is_gone(worker) for worker in server.workers) for _ in range(2)))
        return "Every worker has been replaced" in server.log

    def restart():
        server.process.send_signal(signal.SIGHUP)
        wait_for(is_done)

    assert texts(ask_through(restart, server, [LONG] * 6)) == {"ab" * 1000}
    assert (server.replicas, all(map(is_gone, old))) == ([("ready", 1)] * replicas, True)
    # A device has room for one worker. Elsewhere, the old one serves until the new one is ready.
    assert counts <= ({replicas - 1, replicas} if device else {replicas, replicas + 1})


@pytest.mark.parametrize(("device", "kept"), [([], 2), (["--on-accelerator"], 1)])
def test_a_new_worker_that_fails_stops_the_restart(launch, tmp_path, device, kept):
    broken = tmp_path / "broken"
    server = launch("echo", "--replicas", "2", "--fail-if", str(broken), *device)
    wait_for(lambda: server.wait_until_ready().replicas == [("ready", 0)] * 2)
    old = server.workers
    broken.touch()
    error = server.http.post("/admin/restart").json()["error"]
    assert (error["code"], "the weights are gone" in error["message"]) == ("restart_failed", True)
    assert sum(not is_gone(worker) for worker in old) == kept
    assert ask(server, max_tokens=5).only.text == "Hello"
    broken.unlink()
    assert server.http.post("/admin/restart").status_code == 200
    assert all(map(is_gone, old))


def test_a_restart_revives_a_replica_that_gave_up(launch, tmp_path):
    broken = tmp_path / "broken"
    server = launch("echo", "--replicas", "2", "--fail-if", str(broken))
    wait_for(lambda: server.wait_until_ready().replicas == [("ready", 0)] * 2)
    broken.touch()
    server.workers[0].kill()
    wait_for(lambda: ("failed", 0) in server.replicas)
    broken.unlink()
    assert server.http.post("/admin/restart").status_code == 200
    for worker in server.workers:
        worker.kill()
    wait_for(lambda: server.replicas == [("ready", 2)] * 2)


@pytest.mark.parametrize("device", [[], ["--on-accelerator"]], ids=["cpu", "accelerator"])
def test_with_new_weights_the_old_worker_finishes_its_answers(launch, tmp_path, device):
    (weights := tmp_path / "model.safetensors").write_text("old")
    server = launch(str(tmp_path), *device).wait_until_ready()

    def restart():
        weights.write_text("newer")
        assert server.http.post("/admin/restart").status_code == 200

    assert texts(ask_through(restart, server, [LONG] * 2)) == {"ab" * 1000}
    with server.stream(COMPLETIONS, ENDLESS) as events:
        next(events)
        weights.write_text("newest")
        server.worker.kill()
        assert list(events)[-1]["error"]["code"] == "weights_changed"


def restart_from(server, address, **headers):
    with httpx.Client(transport=httpx.HTTPTransport(local_address=address)) as client:
        return client.post(f"{server.url}/admin/restart", headers=headers, timeout=60).status_code


def test_only_the_admin_networks_may_restart(launch):
    server = launch("echo", "--admin-networks", "127.0.0.4/30", "::1").wait_until_ready()
    assert restart_from(server, "127.0.0.1") == 403
    assert restart_from(server, "127.0.0.1", **{"X-Forwarded-For": "127.0.0.5"}) == 403
    assert restart_from(server, "127.0.0.5", **{"X-Forwarded-For": "127.0.0.5"}) == 403
    assert restart_from(server, "127.0.0.5", Origin="http://localhost:3000") == 403
    assert server.replicas == [("ready", 0)]
    assert restart_from(server, "127.0.0.5") == 200
    assert server.replicas == [("ready", 1)]
    assert restart_from(launch("echo", "--admin-networks").wait_until_ready(), "127.0.0.1") == 403
