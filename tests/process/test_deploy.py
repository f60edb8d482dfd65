"""What is in deploy/, with the real programs that read it."""

import contextlib
import json
import math
import os
import re
import shlex
import socket
import ssl
import subprocess
import time

import httpx
import pytest
import trustme
import yaml

from gateway.config.load import load_config, load_worker_config
from gateway.config.sources import remembering
from tests.support.asking import COMPLETIONS, ask
from tests.support.server import ROOT, wait_for

DEPLOY = ROOT / "deploy"
MONITORING = DEPLOY / "monitoring"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def listening(port, *command):
    def is_open():
        assert process.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(command) as process:
        try:
            wait_for(is_open)
            yield
        finally:
            process.terminate()


def adapted(path, changes):
    text = path.read_text()
    for old, new in changes.items():
        assert old in text
        text = text.replace(old, str(new))
    return text


@pytest.mark.needs("nginx")
def test_a_stream_passes_through_nginx_under_a_root_path_token_by_token(launch, tmp_path):
    example = re.search(r"headrace serve MODEL (.*)", (DEPLOY / "nginx.conf").read_text())[1]
    server = launch("echo", *shlex.split(example), "--step-seconds", "0.2").wait_until_ready()
    authority, port, trust = trustme.CA(), free_port(), ssl.create_default_context()
    authority.configure_trust(trust)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "pem")
    changes = {
        "127.0.0.1:8000": server.url.removeprefix("http://"),
        "listen 443": f"listen 127.0.0.1:{port}",
        **{f"/etc/ssl/headrace/{name}.pem": tmp_path / "pem" for name in ("cert", "key")},
    }
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    folders = "".join(f"{kind}_temp_path {tmp_path};" for kind in kinds)
    (config := tmp_path / "nginx.conf").write_text(
        f"daemon off; master_process off; pid {tmp_path}/pid; events {{}}\n"
        f"http {{ access_log off; gzip on; {folders}\n{adapted(DEPLOY / 'nginx.conf', changes)} }}"
    )
    transport = httpx.HTTPTransport(verify=trust, local_address="127.0.0.9")
    with (
        listening(port, "nginx", "-e", "stderr", "-c", config),
        httpx.Client(transport=transport, headers={"authorization": "Bearer KEY"}) as http,
    ):
        url = f"https://127.0.0.1:{port}/llm"
        body = {"prompt": "abc", "max_tokens": 1000, "stream": True}
        with http.stream("POST", url + COMPLETIONS, json=body) as reply:
            # Held back, tokens would come a buffer at a time, or after all 200 seconds.
            pieces = reply.iter_raw()
            assert [next(pieces).count(b"data: ") for _ in range(6)].count(1) >= 4
        assert "<title>Headrace" in http.get(url, follow_redirects=True).text
    server.wait_for_log("127.0.0.9 key-1 POST /v1/completions 200")


@pytest.mark.needs("prometheus")
def test_prometheus_scrapes_the_server_and_every_query_has_data(launch, tmp_path):
    (keys := tmp_path / "a.yaml").write_text("keys: [{name: a, key: scraper, metrics-only: true}]")
    server = launch("echo", "--api-key", "k", "--config", keys).wait_until_ready()
    server.http.headers["authorization"] = "Bearer k"
    (tmp_path / "key").write_text("scraper")
    changes = {
        "15s": "200ms",
        "headrace:8000": server.url.removeprefix("http://"),
        "/run/secrets/headrace-key": tmp_path / "key",
        "alerts.yml": MONITORING / "alerts.yml",
    }
    (config := tmp_path / "config").write_text(adapted(MONITORING / "prometheus.yml", changes))
    panels = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
    queries = {target["expr"] for panel in panels for target in panel["targets"]}
    [scaler] = yaml.safe_load((DEPLOY / "kubernetes/scaling.yaml").read_text())["spec"]["triggers"]
    queries.add(scaler["metadata"]["query"])
    [group] = yaml.safe_load((MONITORING / "alerts.yml").read_text())["groups"]
    queries |= {re.sub(r"(>|==) [\d.]+\s*$", ">= -1", rule["expr"]) for rule in group["rules"]}
    queries = {query.replace("unless", "and") for query in queries}

    port = free_port()
    flags = [f"--config.file={config}", f"--storage.tsdb.path={tmp_path}/data"]
    with (
        listening(port, "prometheus", *flags, f"--web.listen-address=127.0.0.1:{port}"),
        httpx.Client(base_url=f"http://127.0.0.1:{port}/api/v1", trust_env=False) as api,
    ):

        def has_data(query):
            query = query.replace("$__rate_interval", "1m").replace("$model", ".*")
            reply = api.get("/query", params={"query": query})
            series = reply.json()["data"]["result"] if reply.is_success else []
            return series and not any(math.isnan(float(one["value"][1])) for one in series)

        deadline = time.monotonic() + 60
        while queries := {query for query in queries if not has_data(query)}:
            assert time.monotonic() < deadline, queries
            for tier in ("default", "flex"):
                ask(server, max_tokens=20, service_tier=tier)
        [loaded] = api.get("/rules").json()["data"]["groups"]
        assert {rule["state"] for rule in loaded["rules"]} <= {"inactive", "pending"}


@pytest.mark.needs("promtool")
def test_the_alerts_fire_when_they_should():
    subprocess.run(["promtool", "check", "rules", MONITORING / "alerts.yml"], check=True)
    subprocess.run(["promtool", "test", "rules", ROOT / "tests/support/alerts.yml"], check=True)


def test_the_pods_commands_are_understood_and_fit_together():
    def pod(name):
        deployment = next(yaml.safe_load_all((DEPLOY / "kubernetes" / name).read_text()))
        return deployment["spec"]["template"]["spec"]

    front, worker = pod("front.yaml"), pod("workers.yaml")
    with remembering({"/etc/headrace-config/headrace.toml": 'api-key = "k"'}):
        serving = load_config(front["containers"][0]["args"][1:])
    assert serving.keys
    working = load_worker_config(worker["containers"][0]["args"][1:])
    assert (serving.models[0].engine_flags, working.engine_flags) == ([], [])
    assert (working.node.served_model_name or working.node.model) in serving.models[0].names
    assert working.node.connect.endswith(serving.link.accept_workers.rpartition(":")[2])
    assert front["terminationGracePeriodSeconds"] > serving.network.shutdown_timeout + 10


@pytest.mark.needs("uv")
def test_the_front_alone_installs_with_no_model_library_and_serves(spread, tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "VIRTUAL_ENV"}
    subprocess.run([DEPLOY / "install", "front", tmp_path / "env"], check=True, env=environment)
    assert not list(tmp_path.glob("env/lib/*/site-packages/t[or][ra][cn]*"))  # torch, transformers
    flags = ["--otlp-traces-endpoint", f"127.0.0.1:{free_port()}"]
    outside = {"cwd": tmp_path, "env": {"PYTHONPATH": "", "OTEL_TRACES_SAMPLER": "always_off"}}
    front = spread.front(*flags, command=[tmp_path / "env/bin/headrace"], **outside)
    spread.worker()
    front.wait_until_ready()
    assert ask(front, max_tokens=5).only.text == "Hello"
    paths = ("/", "/page/vendor/markdown-it.js", "/metrics", "/openapi.json", "/v1/batches")
    assert [front.http.get(path).status_code for path in paths] == [200] * 5
