"""Reloads: what they change, what they keep, and what they refuse."""

import contextlib
import itertools
import json
import signal
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from bench.servers import SIMULATED
from bench.simulated import answer_to
from tests.support.asking import COMPLETIONS, ask, ask_streamed, ask_whole, refusal
from tests.support.batches import Batches, assert_each_is_answered_once, row
from tests.support.interrupting import are_whole, ask_through, questions
from tests.support.readings import reading
from tests.support.reloading import Build, bearer, failed_reload, keys, pids, reload, run_headrace
from tests.support.remote import wait_for_states
from tests.support.server import Server, is_gone, wait_for

ENDLESS = {"prompt": "abc", "max_tokens": 900_000}
TWO_MODELS = '[[models]]\nmodel = "a"\n[[models]]\nmodel = "b"\nmax-num-seqs = {}\n'


@pytest.fixture
def config(tmp_path):
    (path := tmp_path / "headrace.toml").write_text('model = "echo"\n')
    return path


def test_twenty_reloads_under_load_lose_nothing(launch, config, tmp_path):
    def write(guest="old", slots=128):
        config.write_text(keys(admin="root", guest=guest) + TWO_MODELS.format(slots))

    write()
    build, flags = Build(tmp_path / "build"), ["--config", config, "--step-seconds", "0.02"]
    server = launch(*flags, engine=SIMULATED, **build.options).wait_until_ready()
    server.http.headers.update(bearer("root"))
    wait_for_states(server, "ready", "ready")
    is_over, numbers = threading.Event(), itertools.count()

    def keep_asking(way, model, length):
        count = 0
        while not is_over.is_set():
            prompt = f"request {next(numbers)}"
            answer = way(server, model=model, prompt=prompt, max_tokens=length)
            assert answer.only.text == answer_to(prompt, length)
            count += 1
        return count

    def changes():
        """Yields each reload's models with new workers."""
        yield from [[]] * 4
        write(guest="new")
        yield []
        statuses = [
            server.http.get("/status", headers=bearer(k)).status_code for k in ("old", "new")
        ]
        assert statuses == [401, 200]
        build.install("gateway/api/ops/health.py", '{"version": VERSION}', '{"version": "next"}')
        yield []
        assert server.http.get("/version").json() == {"version": "next"}
        write(guest="new", slots=100)
        yield ["b"]
        build.install("engine_worker/stepping/stepper.py", "import time\n", "import time  # next\n")
        yield ["a", "b"]
        yield from [[]] * 12

    batches, rows = Batches(server, "root"), [row(n, 40, model="a") for n in range(2000)]
    batch = batches.start(rows)
    with ThreadPoolExecutor(66) as threads:
        clients = [threads.submit(keep_asking, ask_streamed, "ab"[n % 2], 150) for n in range(64)]
        clients += [threads.submit(keep_asking, ask_whole, model, 2) for model in "ab"]
        try:
            for restarted in changes():
                front, replicas = pids(server)
                assert reload(server)["models"]["restarted"] == restarted
                new_front, new_replicas = pids(server)
                assert new_front != front
                assert [name for name in "ab" if new_replicas[name] != replicas[name]] == restarted
        finally:
            is_over.set()
    assert batches.sdk.batches.retrieve(batch.id).request_counts.completed
    assert min(client.result() for client in clients) > 1
    ended = batches.end(batch)
    assert_each_is_answered_once(rows, batches.lines(ended.output_file_id))
    wait_for(lambda: (len(server.fronts), len(server.workers)) == (1, 2))
    assert ("Traceback" in server.log, server.log.count("INFO Reloaded")) == (False, 20)


def test_the_reply_and_the_command_say_what_changed(launch, config):
    config.write_text(keys(admin="root", gone="1", kept="2") + TWO_MODELS.format(4))
    server = launch("--config", config, env={"HEADRACE_API_KEY": "3"}).wait_until_ready()
    server.http.headers.update(bearer("root"))
    models = TWO_MODELS.format(5).replace('"a"', '"c"')
    config.write_text("send-timeout = 9\n" + keys(admin="root", kept="4", new="5") + models)
    assert reload(server) == {
        "status": "ok",
        "settings": ["send-timeout", "max-num-seqs of b", "engine-flags of b"],
        "keys": {
            "added": ["new"],
            "removed": ["gone"],
            "changed": ["kept"],
            "from_environment": ["key-1"],
        },
        "models": {
            "added": ["c"],
            "removed": ["a"],
            "restarted": ["b"],
            "kept": [],
            "reasons": {"b": "its settings changed"},
        },
    }
    assert refusal(server, 404, model="a")["code"] == "model_not_found"
    assert "front" not in server.http.get("/status", headers=bearer("5")).json()
    by_pid = run_headrace("reload", "--pid", server.process.pid)
    assert "does not read again: key-1\nModels that kept their workers: c, b\n" in by_pid.stdout
    by_url = run_headrace("reload", "--url", f"{server.url}/v1", "--admin-key", "root", "--json")
    assert json.loads(by_url.stdout)["models"]["kept"] == ["c", "b"]
    no_admin = run_headrace("reload", "--url", server.url, "--admin-key", "5")
    assert (no_admin.returncode, "needs an admin key" in no_admin.stderr) == (1, True)
    config.write_text("port = [")
    failed = run_headrace("reload", "--pid", server.process.pid)
    assert (failed.returncode, "cannot read --config" in failed.stderr) == (1, True)


def test_the_command_finds_the_one_server_and_does_not_guess_among_several():
    with contextlib.ExitStack() as stack:
        own = {"TMPDIR": stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))}
        assert "no running server" in run_headrace("reload", env=own).stderr
        first = stack.enter_context(Server("echo", env=own)).wait_until_ready()
        front = first.front
        assert run_headrace("reload", env=own).returncode == 0
        assert pids(first)[0] != front.pid
        stack.enter_context(Server("echo", env=own)).wait_until_ready()
        assert "choose with --pid" in run_headrace("reload", env=own).stderr


def test_a_reload_that_fails_changes_nothing(launch, config, tmp_path):
    good, build = 'model = "echo"\n' + keys(admin="root"), Build(tmp_path / "build")
    config.write_text(good)
    server = launch("--config", config, **build.options).wait_until_ready()
    server.http.headers.update(bearer("root"))
    before = pids(server)
    faults = {
        "model = [": "cannot read --config",
        good.replace("[[keys]]", "[[key]]"): "write [[keys]]",
        f"{good}send-timeout = 5": "above the first [[table]]",
        'model = "echo"': "no API keys left",
        f'host = "0.0.0.0"\n{good}': "cannot change the setting for host",
        f"max-num-sequences = 4\n{good}": "--max-num-sequences",
        f'chat-template = "{tmp_path}/missing"\n{good}': "cannot read the chat template",
    }
    with server.stream(COMPLETIONS, ENDLESS) as events:
        for text, cause in faults.items():
            config.write_text(text)
            assert cause in failed_reload(server)
        assert server.http.post("/admin/restart").json()["error"]["code"] == "restart_failed"
        config.write_text(good)
        build.install("shared/control.py", "CONTROL_VERSION = ", "CONTROL_VERSION = 9")
        assert "needs a supervisor of its own" in failed_reload(server)
        build.install("gateway/api/app.py", "from pathlib", "from no_such_package")
        assert "No module named 'no_such_package'" in failed_reload(server)
        assert all("choices" in next(events) for _ in range(5000))
    assert (pids(server), len(server.fronts), len(server.workers)) == (before, 1, 1)


def test_sighup_revokes_a_key_and_replaces_the_worker(launch, config):
    config.write_text('model = "echo"\n' + keys(admin="root", guest="old"))
    server = launch("--config", config).wait_until_ready()
    worker = server.worker
    config.write_text('model = "echo"\n' + keys(admin="root"))
    server.process.send_signal(signal.SIGHUP)
    server.wait_for_log("Every worker has been replaced")
    assert (server.http.get("/status", headers=bearer("old")).status_code, is_gone(worker)) == (
        401,
        True,
    )


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_device_has_one_worker_at_a_time_and_requests_wait_for_it(launch, config, replicas):
    flags = ["--config", config, "--on-accelerator", "--replicas", replicas]
    server = launch(*flags).wait_until_ready()
    wait_for_states(server, *["ready"] * replicas)
    old, most = server.workers, 0

    def change():
        nonlocal most
        config.write_text('model = "echo"\nmax-num-seqs = 9\n')
        with ThreadPoolExecutor() as threads:
            reloading = threads.submit(reload, server)
            asking = []
            while not reloading.done():
                most = max(most, len(server.workers))
                if all(one.done() for one in asking):
                    asking.append(threads.submit(ask_whole, server, max_tokens=5))
                with contextlib.suppress(TimeoutError):
                    reloading.result(0.02)
        assert {one.result().only.text for one in asking} == {"Hello"}

    assert are_whole(ask_through(change, server, questions(4, 4000)), 4000)
    assert (most, all(map(is_gone, old)), server.replicas) == (
        replicas,
        True,
        [("ready", 1)] * replicas,
    )


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_bad_engine_flag_on_a_full_device_is_undone(launch, config, replicas):
    server = launch("--config", config, "--on-accelerator", "--replicas", replicas)
    wait_for_states(server.wait_until_ready(), *["ready"] * replicas)
    config.write_text('model = "echo"\nmistyped = 1\nmax-prompt-tokens = 1\n')
    with ThreadPoolExecutor() as threads:
        reloading = threads.submit(failed_reload, server)
        while not reloading.done():
            assert ask_whole(server, max_tokens=5).only.text == "Hello"
    assert "--mistyped" in reloading.result()
    wait_for_states(server, *["ready"] * replicas)


def test_only_new_replicas_and_new_files_start_workers(launch, config, tmp_path):
    (folder := tmp_path / "model").mkdir()
    (folder / "model.safetensors").write_text("old")
    config.write_text(f'model = "{folder}"\n')
    server = launch("--config", config).wait_until_ready()
    first = server.worker
    config.write_text(
        f'model = "{folder}"\nreplicas = 2\nserved-model-name = "m"\nlog-level = "debug"'
    )
    reload(server)
    assert (pids(server)[1]["m"][0], server.replicas) == (first.pid, [("ready", 0)] * 2)
    ask(server, max_tokens=1)
    server.wait_for_log("begins attempt 1")
    for file in ("model.safetensors", "tokenizer.json"):
        old = server.workers
        (folder / file).write_text("newer")
        assert reload(server)["models"]["reasons"] == {"m": "its model files changed"}
        wait_for(lambda old=old: all(map(is_gone, old)))


def test_workers_of_another_protocol_are_replaced(launch, tmp_path):
    build = Build(tmp_path / "build")
    server = launch("echo", "--on-accelerator", **build.options).wait_until_ready()
    build.install("shared/wire.py", "PROTOCOL_VERSION = ", "PROTOCOL_VERSION = 9")
    build.install(
        "shared/wire.py",
        "class Step(Struct, array_like=True, tag=True)",
        'class Step(Struct, array_like=True, tag="S")',
    )
    assert are_whole(ask_through(lambda: reload(server), server, questions(4, 3000)), 3000)
    assert (ask(server, max_tokens=5).only.text, server.replicas) == ("Hello", [("ready", 1)])


def test_remote_workers_serve_both_fronts_and_take_new_settings_in_turn(spread, config):
    front = spread.front("--config", config, model=None)
    nodes = [spread.worker(), spread.worker()]
    wait_for_states(front, "ready", "ready")
    engines = [node.worker for node in nodes]

    def change(text):
        config.write_text(f'model = "echo"\n{text}')
        reload(front)
        assert ask(front, prompt="a", max_tokens=2).only.text == "aa"

    assert are_whole(ask_through(lambda: change(""), front, questions(8, 3000)), 3000)
    assert ([node.worker for node in nodes], reading(front, "headrace_resumes_total")) == (
        engines,
        0,
    )
    limit = "max-prompt-tokens = 4"
    assert are_whole(ask_through(lambda: change(limit), front, questions(8, 3000)), 3000)
    assert (refusal(front, 400)["code"], all(map(is_gone, engines))) == ("prompt_too_long", True)


def test_an_answer_that_outlasts_the_timeout_is_told_so(launch):
    server = launch("echo", "--reload-timeout", "1").wait_until_ready()
    with server.stream(COMPLETIONS, ENDLESS) as events:
        reload(server)
        assert "--reload-timeout" in list(events)[-1]["error"]["message"]
    wait_for(lambda: len(server.fronts) == 1)
    assert reading(server, "vllm:num_requests_running") == 0


def test_a_unix_socket_and_a_log_file_go_on_in_the_new_front(launch, tmp_path):
    socket, log = tmp_path / "s", tmp_path / "log"
    server = launch("echo", "--uds", socket, "--log-file", log)
    server.wait_for_log("is ready at")
    old = server.front
    for last in (False, True):
        with httpx.Client(transport=httpx.HTTPTransport(uds=str(socket))) as http:
            assert http.post("http://localhost/admin/reload").is_success
        wait_for(lambda last=last: last or is_gone(old))
    wait_for(lambda: log.read_text().count("POST /admin/reload 200") == 2)


def test_a_dry_run_checks_and_shows_no_secret(config, tmp_path):
    endpoint = 'otlp-traces-endpoint = "http://me:hush4@collector:4318"\n'
    config.write_text(f'model = "org/huge"\nhf-token = "hush1"\n{endpoint}{keys(admin="hush2")}')
    flags = ["serve", "--dry-run", "--config", config, "--state-dir", tmp_path / "state"]
    shown = run_headrace(*flags, "--api-key", "hush3", "--max-num-batched-tokens", "64")
    settings = json.loads(shown.stdout)
    assert (shown.returncode, "hush" in shown.stdout + shown.stderr) == (0, False)
    assert [key["name"] for key in settings["keys"]] == ["key-1", "admin"]
    assert settings["models"][0]["engine-flags"][1:] == ["--max-num-batched-tokens", "64"]
    assert not (tmp_path / "state").exists()
    for wrong, cause in (
        ("--api-key=hush2", "the same key"),
        ("--ssl-certfile=none", "cannot read"),
    ):
        failed = run_headrace(*flags, wrong)
        assert (failed.returncode, cause in failed.stderr) == (1, True)
