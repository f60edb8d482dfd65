"""Runs the real `headrace` command, and talks to it over real sockets."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import psutil
import pytest

from bench.servers import CPU_ENVIRONMENT, STAY_LOCAL, children_running

ROOT = Path(__file__).parents[2]
CPU_VLLM = ROOT / ".venv-vllm"
# The official vLLM, with the model runner of a GPU. Another version's folder can be named.
VLLM_V2 = Path(os.environ.get("HEADRACE_TEST_VLLM_V2", ROOT / ".venv-vllm-v2"))
ECHO = "tests.support.echo_engine:EchoEngine"


def vllm_environment(vllm):
    # In one cache, each version would replace what the other has learnt of a model class.
    own = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CACHE_ROOT": str(vllm / "cache")}
    interpreter = {"TRITON_INTERPRET": "1"} if vllm == VLLM_V2 else {}
    return CPU_ENVIRONMENT | STAY_LOCAL | own | interpreter


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.02)
    return result


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Command:
    """A `headrace` process, with its output in a file."""

    def __init__(
        self,
        *arguments,
        engine=None,
        cwd=None,
        env=None,
        command=None,
        vllm=CPU_VLLM,
        has_spare=False,
    ):
        bin_dir = Path(sys.executable).parent
        environment = {**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT), **(env or {})}
        environment.pop("PYTHONDONTWRITEBYTECODE", None)  # it doubles the time of each start
        if "vllm" in (engine or "").lower():
            bin_dir = vllm / "bin"
            environment |= vllm_environment(vllm)
            arguments += ("--enforce-eager",)
        # A spare would double the time that the tests spend on imports.
        has_workers = arguments[:1] in (("serve",), ("worker",)) and not command
        if has_workers and not has_spare and engine in (None, "vllm", "portable"):
            arguments = (arguments[0], "--disable-spare-worker", *arguments[1:])
        # A real engine takes all the CPU that it can get, and other tests run beside it.
        nice = ["nice", "-n", "5"] if re.search("vllm|portable", engine or "") else []
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [*nice, *(command or [bin_dir / "headrace"]), *map(str, arguments)],
                stdout=log,
                stderr=log,
                env=environment,
                cwd=cwd,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        try:
            self.process.wait(20)
        finally:
            self.process.kill()
            self._folder.cleanup()

    @property
    def log(self):
        """A thread writes it, so wait for a line that may have been logged only just now."""
        return self._log.read_text(errors="replace")

    @property
    def workers(self):
        return self.children("engine_worker")

    @property
    def fronts(self):
        return self.children("gateway.front")

    @property
    def front(self):
        [front] = self.fronts
        return front

    def children(self, module):
        return children_running(psutil.Process(self.process.pid), module)

    @property
    def worker(self):
        [worker] = self.workers
        return worker

    def fatal_error(self):
        """The last line of a server that ends by itself, which must be a failure."""
        assert self.process.wait(300) != 0
        return self.log.splitlines()[-1]

    def wait_for_log(self, pattern):
        def found():
            assert self.process.poll() is None, self.log
            return re.search(pattern, self.log)

        return wait_for(found, 500)


class HttpClient:
    """Ways to talk to a server through its `http`."""

    def connect(self):
        return socket.create_connection((self.http.base_url.host, self.http.base_url.port), 60)

    def send_raw(self, path, body, headers=""):
        """Send a request and read nothing, so that the test decides when the client leaves."""
        payload = json.dumps(body).encode()
        connection = self.connect()
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\n{headers}"
        head += f"Content-Length: {len(payload)}\r\n\r\n"
        connection.sendall(head.encode() + payload)
        return connection

    @contextlib.contextmanager
    def stream(self, path, body):
        """Yields the events' payloads one by one."""
        with self.http.stream("POST", path, json={**body, "stream": True}) as response:
            assert response.status_code == 200, response.read()
            assert response.headers["content-type"].startswith("text/event-stream")
            lines = response.iter_lines()
            yield (_payload(line) for line in lines if line not in ("", ": keep-alive"))

    @contextlib.contextmanager
    def named_events(self, path, body=None, **options):
        """For the dialects whose events each have a name. Without a body, it is a GET."""
        method, body = ("POST", {**body, "stream": True}) if body else ("GET", None)
        with self.http.stream(method, path, json=body, **options) as response:
            assert response.status_code == 200, response.read()
            lines = (line for line in response.iter_lines() if line.startswith(("event", "data")))
            yield (_named(name, _payload(data)) for name, data in zip(lines, lines, strict=True))


class Server(Command, HttpClient):
    def __init__(self, *arguments, engine=ECHO, port=0, state_dir="state", **options):
        self._state = tempfile.TemporaryDirectory()
        # Tests leave endless requests behind, which must not hold up the end.
        defaults = ["--port", port, "--shutdown-timeout", "0"]
        if engine:
            defaults += ["--engine", engine]
        if state_dir:
            defaults += ["--state-dir", Path(self._state.name, state_dir)]
        super().__init__("serve", *defaults, *arguments, engine=engine, **options)
        self.http = httpx.Client(timeout=300, trust_env=False, limits=httpx.Limits())

    def __exit__(self, *_):
        self.http.close()
        with self._state:
            super().__exit__()

    @property
    def replicas(self):
        """The state and the count of restarts of each."""
        return [tuple(entry.values()) for entry in self.http.get("/health").json()["replicas"]]

    def wait_until_listening(self):
        self.url = self.wait_for_log(r"Listening on (\S+)")[1]
        self.http.base_url = self.url
        return self

    def wait_until_ready(self):
        self.wait_for_log("is ready at")
        return self.wait_until_listening()


def _payload(line):
    assert line.startswith("data: ")
    return "[DONE]" if line == "data: [DONE]" else json.loads(line[6:], parse_constant=pytest.fail)


def _named(name, payload):
    assert name == f"event: {payload['type']}"
    return payload
