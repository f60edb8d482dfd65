"""/admin/models and `headrace models`."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from bench.servers import SIMULATED
from bench.simulated import answer_to
from tests.support.asking import COMPLETIONS
from tests.support.batches import Batches, row
from tests.support.on_demand import check_answer, config_of, states, text_of, until_states
from tests.support.reloading import kill_front, pids, reload, run_headrace
from tests.support.server import ECHO, wait_for


def add(server, **entry):
    return server.http.post("/admin/models", json=entry)


def test_an_added_model_outlasts_reloads_and_restarts_until_it_is_removed(launch, tmp_path):
    def start(model="a"):
        return launch(model, "--state-dir", tmp_path, "--max-num-seqs", "7", engine=SIMULATED)

    def models(*words):
        done = run_headrace("models", *words, "--url", server.url)
        assert done.returncode == 0, done.stderr
        return done.stdout

    server = start().wait_until_ready()
    before = pids(server)[1]["a"]
    assert models("add", "org/b", "--max-model-len", "99", "--overlap") == "Added 'org/b'.\n"
    assert pids(server)[1]["a"] == before
    check_answer(server, "org/b")
    [_, added] = server.http.get("/status").json()["models"]
    assert added["replicas"][0]["slots"] == 7
    assert reload(server)["models"]["kept"] == ["a", "org/b"]
    wait_for(lambda: len(server.fronts) == 1)
    kill_front(server)
    check_answer(server, "org/b")
    assert models("unload", "org/b") == "Unloaded 'org/b'.\n"
    assert models("list").split()[4:] == ["a", "config", "loaded", "org/b", "added", "unloaded"]
    server.process.terminate()
    server.process.wait()

    assert all(part in start("org/b").fatal_error() for part in ("'org/b'", "models.json"))
    server = start().wait_until_ready()
    until_states(server, **{"a": "loaded", "org/b": "loaded"})
    assert server.http.get("/v1/models/org/b").json()["max_model_len"] == 99
    with server.stream(COMPLETIONS, {"model": "org/b", "prompt": "x", "max_tokens": 98}) as chunks:
        assert json.loads(models("remove", "org/b", "--json"))["deleted"]
        assert server.http.get("/v1/models/org/b").status_code == 404
        assert text_of(chunks) == answer_to("x", 98)
    wait_for(lambda: len(server.workers) == 1)
    assert json.loads((tmp_path / "models/models.json").read_text())["models"] == []


def test_the_default_folder_keeps_no_model_for_a_later_server(launch, tmp_path):
    options = {"state_dir": None, "env": {"XDG_STATE_HOME": str(tmp_path)}, "engine": SIMULATED}
    with launch("a", **options) as server:
        add(server.wait_until_ready(), model="b").raise_for_status()
        assert reload(server)["models"]["kept"] == ["a", "b"]
    assert list(states(launch("a", **options).wait_until_ready())) == ["a"]


def test_adds_at_once_all_hold_and_take_no_edit_from_the_config_file(launch, tmp_path):
    path = config_of(tmp_path, "max-loaded-models = 1", a="")
    server = launch("--config", path, engine=SIMULATED).wait_until_ready()
    path.write_text("half an edit")
    with ThreadPoolExecutor() as clients:
        replies = clients.map(lambda name: add(server, model=name).status_code, "bcd")
        assert list(replies) == [200] * 3
    for name in "abcd":
        check_answer(server, name)
        assert list(states(server).values()).count("loaded") == 1


def test_a_model_that_cannot_be_added_or_removed_changes_nothing(launch, tmp_path):
    server = launch("echo", "--state-dir", tmp_path).wait_until_ready()
    add(server, model="b").raise_for_status()
    stored = (tmp_path / "models/models.json").read_text()
    for entry, status, cause in [
        ({}, 400, "`model` is missing"),
        ({"model": "b"}, 409, "is taken"),
        ({"model": "c", "served_model_name": ["d", "echo"]}, 400, "also named 'echo'"),
        ({"model": "c", "port": 1}, 400, "whole server"),
        ({"model": "c", "replicas": "many"}, 400, "replicas"),
        ({"model": "c", "trust_remote_code": True}, 400, "trust-remote-code"),
        ({"model": "c", "fail_if": str(tmp_path)}, 400, "the weights are gone"),
    ]:
        reply = add(server, **entry)
        assert (reply.status_code, cause in reply.text) == (status, True), reply.text
    for name, status, cause in [("echo", 409, "config"), ("c", 404, "'b'")]:
        reply = server.http.delete(f"/admin/models/{name}")
        assert (reply.status_code, cause in reply.text) == (status, True), reply.text
    assert states(server) == {"echo": "loaded", "b": "loaded"}
    assert (tmp_path / "models/models.json").read_text() == stored


def test_a_model_that_is_nowhere_takes_no_room_from_another(launch):
    server = launch("echo", "--max-loaded-models", "1").wait_until_ready()
    for model, cause in [("./missing", "no such folder"), ("org/mistyped", "Check its spelling")]:
        reply = add(server, model=model, engine="portable")
        assert (reply.status_code, cause in reply.text) == (400, True), reply.text
    assert "Unloading" not in server.log


def test_requests_wait_for_a_model_that_lost_its_room_as_the_server_started(launch, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    server = launch("a", "--max-loaded-models", "1", "--gate", first).wait_until_listening()
    with ThreadPoolExecutor() as clients:
        clients.submit(add, server, model="b", gate=str(second))
        wait_for(lambda: states(server)["a"] == "unloaded")
        refused = server.http.post(COMPLETIONS, json={"prompt": "a", "queue_timeout": 0.2})
        for gate in (first, second):
            gate.touch()
    assert refused.json()["error"]["code"] == "queue_timeout"


def test_a_batch_waits_while_its_model_is_removed(launch):
    server = launch("a", "--max-num-seqs", "2", engine=SIMULATED).wait_until_ready()
    add(server, model="b").raise_for_status()
    batches = Batches(server)
    batch = batches.completed(batches.start([row(n, 50, model="b") for n in range(16)]), 1)
    server.http.delete("/admin/models/b").raise_for_status()
    batches.until(batch, lambda now: now.errors)
    add(server, model="b").raise_for_status()
    assert batches.end(batch).request_counts.completed == 16


def test_a_model_that_is_being_added_shows_its_progress(launch, tmp_path):
    server = launch("echo", engine=ECHO).wait_until_ready()
    with ThreadPoolExecutor() as clients:
        adding = clients.submit(add, server, model="slow", gate=str(tmp_path / "gate"))
        expected = [{"name": "slow", "progress": "reading the weights"}]
        wait_for(lambda: server.http.get("/status").json()["incoming"] == expected)
        assert (
            "loading: reading the weights"
            in run_headrace("models", "list", "--url", server.url).stdout
        )
        (tmp_path / "gate").touch()
    assert (adding.result().status_code, server.http.get("/status").json()["incoming"]) == (200, [])


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("add --dtype float32 m", "comes before|unrecognized"),
        ("list --dtype float32", "unrecognized"),
        ("rm m", "one of add, list"),
    ],
)
def test_a_mistyped_command_calls_no_server(words, cause):
    done = run_headrace("models", *words.split())
    assert done.returncode == 1
    assert any(part in done.stderr for part in cause.split("|")), done.stderr
