"""Runs the tests in dry_vllm/, which import vLLM, in the environment that has it."""

import os
import subprocess

from tests.support.server import ROOT, vllm_environment


def test_on_the_locked_vllm(vllm_v2):
    options = ["--noconftest", "-p", "no:cacheprovider", "-o", "addopts=--import-mode=importlib"]
    command = [vllm_v2 / "bin/python", "-m", "pytest", *options, "-W", "ignore", "-q", "--tb=short"]
    environment = os.environ | vllm_environment(vllm_v2) | {"PYTEST_ADDOPTS": ""}
    done = subprocess.run(
        [*command, "tests/engines/dry_vllm"],
        cwd=ROOT,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-20_000:] + done.stderr[-2000:]
