"""Headrace as it is installed outside the checkout, with only what it declares."""

import os
import re
import subprocess
import tomllib

import pytest

from bench.servers import SIMULATED
from tests.support.server import ROOT, Server

MODEL_LIBRARIES = "torch|transformers|peft|sentence-transformers"


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)


@pytest.mark.needs("uv")
def test_a_wheel_serves_its_page_and_loads_itself(tmp_path):
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    light = [name for name in declared if not re.match(MODEL_LIBRARIES, name)]
    run("uv", "build", "--wheel", "--out-dir", tmp_path, ROOT, cwd=tmp_path).check_returncode()
    run("uv", "venv", "env", cwd=tmp_path).check_returncode()
    for packages in (light, ["--no-deps", *tmp_path.glob("*.whl")]):
        run("uv", "pip", "install", "--python", "env", *packages, cwd=tmp_path).check_returncode()

    headrace = tmp_path / "env/bin/headrace"
    options = {"command": [headrace], "cwd": tmp_path, "env": {"PYTHONPATH": ""}}
    with Server("sim", "--step-seconds", "0", engine=SIMULATED, **options) as server:
        server.wait_until_ready()
        for file in (ROOT / "gateway/api/ops/static").glob("*.js"):
            assert server.http.get(f"/page/{file.name}").content == file.read_bytes()
        load = (headrace, "bench", "load", "--url", server.url, "--requests", "4")
        done = run(*load, cwd=tmp_path)
        assert (done.returncode, "Requests/s" in done.stdout) == (0, True), done.stderr
        assert "the `bench` extra" in run(*load, "--html", "a.html", cwd=tmp_path).stderr
