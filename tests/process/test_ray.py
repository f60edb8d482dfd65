"""A real Ray cluster, whose nodes are groups of processes here."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.support.asking import ask
from tests.support.interrupting import are_whole, ask_through, questions
from tests.support.namespaces import ip
from tests.support.readings import reading
from tests.support.remote import wait_for_states
from tests.support.server import ROOT, is_gone, wait_for

pytestmark = [pytest.mark.own_network, pytest.mark.needs("ip", "unshare")]

NODE_IP = "10.77.0.1"
ADDRESS = f"{NODE_IP}:6379"
ENVIRONMENT = {
    "PYTHONPATH": str(ROOT),
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": "0123456789abcdef",
}


class Node:
    def __init__(self, *flags):
        start = [Path(sys.executable).with_name("ray"), "start", "--block", "--num-cpus=2"]
        flags += (f"--node-ip-address={NODE_IP}", "--object-store-memory=80000000")
        self.process = subprocess.Popen([*start, *flags], env=os.environ | ENVIRONMENT)
        wait_for(lambda: any(process.name() == "raylet" for process in self.family), 120)

    @property
    def family(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    @property
    def engines(self):
        """Each has a forked copy of itself."""
        with contextlib.suppress(psutil.Error):
            ours = [process for process in self.family if "engine_worker" in process.cmdline()]
            return [process for process in ours if process.parent() not in ours]

    def kill(self):
        if self.process.poll() is None:
            for process in [psutil.Process(self.process.pid), *self.family]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            self.process.wait()


@contextlib.contextmanager
def cluster(size):
    ip(f"address add {NODE_IP}/32 dev lo")
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))  # sockets' paths
        head = ["--head", "--include-dashboard=false", f"--temp-dir={folder}"]
        nodes = []
        for flags in [head, *[[f"--address={ADDRESS}"]] * (size - 1)]:
            nodes.append(Node(*flags))
            stack.callback(nodes[-1].kill)
        status = f"import ray; ray.init({ADDRESS!r}); exit(len(ray.nodes()) != {size})"
        count = [sys.executable, "-c", status]
        wait_for(lambda: not subprocess.run(count, env=os.environ | ENVIRONMENT).returncode, 120)
        yield nodes


def test_killing_a_node_under_load_loses_no_stream_and_its_worker_is_placed_again(launch):
    with cluster(2) as (head, other):
        flags = ["--replicas", "2", "--ray-address", ADDRESS, "--step-seconds", "0.01"]
        server = launch("echo", *flags, env=ENVIRONMENT).wait_until_listening()
        wait_for_states(server, "ready", "ready", seconds=120)
        assert (len(head.engines), len(other.engines)) == (1, 1)

        assert are_whole(ask_through(other.kill, server, questions(32)))
        assert reading(server, "headrace_resumes_total") == 16
        wait_for_states(server, "ready", "ready", seconds=180)
        engines = head.engines
        assert len(engines) == 2

        server.process.kill()
        wait_for(lambda: all(map(is_gone, engines)))


def test_wrong_settings_end_the_start_and_a_lost_driver_is_replaced(launch):
    with cluster(1):
        flags = ["--ray-address", ADDRESS]
        assert "--mistyped" in launch("echo", *flags, "--mistyped", env=ENVIRONMENT).fatal_error()
        server = launch("echo", *flags, env=ENVIRONMENT).wait_until_ready()
        server.children("gateway.supervisor.ray_driver")[0].kill()
        server.wait_for_log("Ray will try again")
        assert ask(server, max_tokens=5).only.text == "Hello"


def test_a_placed_workers_lines_keep_their_level_and_request_id(launch):
    with cluster(1):
        flags = ["--ray-address", ADDRESS, "--log-format", "json"]
        server = launch("echo", *flags, env=ENVIRONMENT).wait_until_ready()
        body, headers = {"prompt": "fault in add"}, {"x-request-id": "mine"}
        server.http.post("/v1/completions", json=body, headers=headers)
        server.wait_for_log("The engine could not")
        [line] = [json.loads(line) for line in server.log.splitlines() if "could not" in line]
        assert (line["level"], line["request_id"]) == ("ERROR", "mine")
        assert line["message"].startswith("(headrace worker echo pid=")
        assert "Traceback" in line["exception"]


def test_no_cluster_ends_the_start(launch):
    assert "cannot use Ray at auto" in launch("echo", "--ray-address", "auto").fatal_error()
