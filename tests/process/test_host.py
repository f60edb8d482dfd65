"""The server on a machine that does not cooperate."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import psutil
import pytest

from tests.support.asking import COMPLETIONS, ask
from tests.support.batches import Batches, row
from tests.support.readings import load, reading
from tests.support.reloading import in_front
from tests.support.remote import wait_for_states
from tests.support.server import ECHO, ROOT, is_gone, wait_for

ENDLESS = {"prompt": "abc", "max_tokens": 900_000}


def after(code):
    """Options for a `headrace` that runs this first."""
    return {
        "command": [
            sys.executable,
            "-c",
            f"{code}\nfrom gateway.cli.main import main\nexit(main())",
        ]
    }


def test_a_log_that_nobody_reads_stops_nothing(tmp_path):
    flags = ["--engine", ECHO, "--port", "0", "--state-dir", tmp_path, "--log-level", "debug"]
    command = [
        Path(sys.executable).with_name("headrace"),
        "serve",
        "echo",
        *flags,
        "--enable-log-requests",
    ]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, **pipes, env=os.environ | {"PYTHONPATH": str(ROOT)}) as server:
        try:
            ready = next(line for line in server.stdout if b"is ready at" in line)
            url = re.search(r"http://[\d.:]+", ready.decode())[0]
            with httpx.Client(base_url=url, timeout=20, trust_env=False) as http:
                for size in [500_000] * 20 + [1] * 1000:  # the worker writes a line for each, too
                    assert http.post(
                        COMPLETIONS, json={"prompt": "x" * size, "max_tokens": 1}
                    ).is_success
                dropped = re.search(
                    r"\nheadrace_log_lines_dropped_total (\S+)", http.get("/metrics").text
                )
                assert float(dropped[1]) > 1000
            server.terminate()
            assert server.wait(20) == 0
        finally:
            server.kill()


@pytest.mark.parametrize("exists", [False, True])
def test_only_its_owner_can_read_a_log_with_prompts(launch, tmp_path, exists):
    if (log := tmp_path / "log") and exists:
        log.touch(0o644)
    launch("echo", "--log-file", log, "--enable-log-requests")
    wait_for(lambda: log.exists() and "Listening" in log.read_text())
    assert log.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("path", "site", "status"),
    [
        ("/abort?trace_id=a", "cross-site", 403),
        ("/v1/models", "cross-site", 403),
        ("/", "cross-site", 200),
        ("/abort?trace_id=a", "same-origin", 200),
        ("/v1/models", "none", 200),
    ],
)
def test_another_sites_page_may_only_link_to_the_page(echo, path, site, status):
    assert echo.http.get(path, headers={"sec-fetch-site": site}).status_code == status


def test_a_worker_that_is_stopped_before_exec_is_replaced(launch, tmp_path):
    stop_once = f"""
import os, signal, subprocess, functools
def stop():
    if os.path.exists({str(tmp_path / "armed")!r}):
        os.remove({str(tmp_path / "armed")!r}), os.kill(os.getpid(), signal.SIGSTOP)
os.register_at_fork(after_in_child=stop)
# Without this, Python uses vfork, which calls no hook.
subprocess.Popen.__init__ = functools.partialmethod(subprocess.Popen.__init__, preexec_fn=bool)"""
    server = launch("echo", **after(stop_once)).wait_until_ready()
    (tmp_path / "armed").touch()
    server.worker.kill()
    wait_for(lambda: not (tmp_path / "armed").exists())
    assert server.http.get("/live", timeout=10).is_success
    assert ask(server, max_tokens=5).only.text == "Hello"


def test_as_the_first_process_it_reaps_orphans_and_obeys_signals(launch):
    first = ["unshare", "--map-root-user", "--pid", "--fork", "--mount-proc", "--kill-child"]
    if subprocess.run([*first, "true"], capture_output=True).returncode:
        pytest.skip("this kernel allows no process namespaces")
    command = [*first, Path(sys.executable).with_name("headrace")]
    server = launch("echo", "--child", command=command).wait_until_ready()
    [init] = psutil.Process(server.process.pid).children()
    try:
        [orphan] = [child for child in init.children(True) if child.name() == "sleep"]
        orphan.parent().kill()
        wait_for(lambda: server.replicas == [("ready", 1)])
        wait_for(lambda: not any(map(is_gone, init.children(True))), 10)
    finally:
        init.terminate()
    assert server.process.wait(20) == 0


def test_a_python_that_lacks_the_names_of_newer_socket_options(launch):
    server = launch("echo", **after("import socket; vars(socket).pop('TCP_NOTSENT_LOWAT', 0)"))
    assert ask(server.wait_until_ready(), max_tokens=5).only.text == "Hello"


def test_the_sockets_folder_may_be_removed(launch, tmp_path_factory):
    temporary = tmp_path_factory.mktemp("t")
    code = f"import tempfile; tempfile.tempdir = {str(temporary)!r}; tempfile.gettempdirb = bytes"
    server = launch("echo", **after(code)).wait_until_ready()
    server.http.timeout = 30

    def clean_and_ask():
        for folder in temporary.iterdir():
            shutil.rmtree(folder, ignore_errors=True)
        assert ask(server, max_tokens=5).only.text == "Hello"

    clean_and_ask()  # perhaps before the worker's sockets are connected
    worker = server.worker
    clean_and_ask()
    worker.kill()
    assert ask(server, max_tokens=5).only.text == "Hello"
    clean_and_ask()
    server.process.terminate()
    assert server.process.wait(20) == 0


@pytest.mark.own_network
def test_any_ipv6_address_takes_ipv4_clients_too(launch):
    if not socket.has_dualstack_ipv6():
        pytest.skip("this kernel has no IPv6")
    port = launch("echo", "--host", "::").wait_until_ready().http.base_url.port
    for host in ("127.0.0.1", "[::1]"):
        assert httpx.post(f"http://{host}:{port}/admin/restart", trust_env=False).is_success


def test_where_fsync_stops_at_the_drive_rows_get_a_full_sync(launch, tmp_path):
    like_macos = """
import fcntl, os
fcntl.F_FULLFSYNC, real = 51, fcntl.fcntl
fcntl.fcntl = lambda *given: os.write(2, b"full\\n") if given[1] == 51 else real(*given)
os.fsync = lambda file: os.write(2, b"partial\\n")"""
    server = launch("echo", **in_front(like_macos, tmp_path)).wait_until_ready()
    assert Batches(server).run([row(1)]).status == "completed"
    server.wait_for_log("full\n")
    assert "partial\n" not in server.log


@pytest.mark.parametrize(
    ("headers", "following"),
    [
        (
            "Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\n",
            b"",
        ),
        ("", b"GET /live HTTP/1.1\r\nHost: localhost\r\n\r\n"),
    ],
    ids=["offers an upgrade", "pipelines"],
)
def test_a_client_that_leaves_cancels_its_job(launch, headers, following):
    server = launch("echo").wait_until_ready()
    with server.send_raw(COMPLETIONS, ENDLESS, headers) as connection:
        connection.sendall(following)
        wait_for(lambda: load(server) == (1, 0))
    wait_for(lambda: load(server) == (0, 0), 15)
    with server.send_raw(COMPLETIONS, {"prompt": "abc"}, headers) as connection:
        assert connection.recv(12) == b"HTTP/1.1 200"


def test_a_planned_restart_does_not_count_toward_the_alert(launch):
    alerts = (ROOT / "deploy/monitoring/alerts.yml").read_text()
    watched = re.search(r"KeepsRestarting\n.*increase\((\w+)", alerts)[1]
    server = launch("echo").wait_until_ready()
    assert server.http.post("/admin/restart").is_success
    assert (reading(server, watched), reading(server, "headrace_restarts_total")) == (0, 1)
    server.worker.send_signal(signal.SIGKILL)
    wait_for(lambda: reading(server, watched) == 1)


def test_copies_that_differ_in_one_byte_are_other_weights(spread, tmp_path):
    for name in ("a", "b"):
        (tmp_path / name).mkdir()
        data = bytes(5000) + name.encode() + bytes(2**22)
        (tmp_path / name / "model.safetensors").write_bytes(data)
    shutil.copytree(tmp_path / "a", tmp_path / "copy", copy_function=shutil.copyfile)
    front = spread.front()
    for count, name in enumerate(("a", "copy", "b"), 1):
        spread.worker("--served-model-name", "echo", model=tmp_path / name)
        wait_for_states(front, *["ready"] * count)
        assert ask(front, max_tokens=1)
    wait_for(lambda: front.log.count("whose weights differ") == 1, 10)
