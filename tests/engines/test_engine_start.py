"""The choice of an engine and a device, and the warm-up."""

import ast
import os

import pytest
import torch

from engine_worker.engines import choose
from engine_worker.engines.portable.options import parse_options
from engine_worker.engines.protocol import Sampled
from engine_worker.runtime.loop import EngineLoop, stepper_of
from engine_worker.runtime.warm_up import warm_up
from shared.errors import StartError
from shared.settings import EngineSettings
from tests.support.echo_engine import EchoEngine
from tests.support.server import ECHO, ROOT

# What vLLM exports at its top, and its errors, adapters and platforms.
PUBLIC_MODULES = {"vllm", "vllm.exceptions", "vllm.lora.request", "vllm.platforms"}


@pytest.mark.parametrize(
    ("cuda", "mps", "flags", "device"),
    [
        (True, False, [], "cuda"),
        (False, True, [], "mps"),
        (False, False, [], "cpu"),
        (True, False, ["--device", "cpu"], "cpu"),
    ],
)
def test_the_portable_engine_takes_a_gpu(monkeypatch, cuda, mps, flags, device):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
    assert parse_options(EngineSettings("m", flags=flags)).device == device


@pytest.mark.parametrize("has_gpu", [True, False])
def test_an_nvidia_gpu_without_vllm_gets_advice(monkeypatch, tmp_path, caplog, has_gpu):
    said = "GPU 0: NVIDIA H100" if has_gpu else "No devices found."
    (program := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{said}'\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setitem(choose.BUILT_IN, "portable", ECHO)
    choose.load_engine(EngineSettings(str(tmp_path), "auto"))
    assert ("--extra vllm" in caplog.text) == has_gpu


class CannotResume(EchoEngine):
    def stage(self, key, prepared, delivered_ids):
        assert not (delivered_ids and prepared.sampling.seed is not None)
        return super().stage(key, prepared, delivered_ids)


class CannotRation(EchoEngine):
    def step(self, budget):
        return (
            [Sampled(key, [], "error") for key in self.answers] if budget else super().step(budget)
        )


@pytest.mark.parametrize(
    ("kind", "cause"), [(CannotResume, "resume an answer"), (CannotRation, "beside bulk work")]
)
def test_the_warm_up_finds_a_path_that_fails(kind, cause):
    engine = kind(EngineSettings("echo"))
    with pytest.raises(StartError, match=cause):
        warm_up(engine, EngineLoop(stepper_of(engine)))


def test_only_compat_imports_the_internals_of_vllm():
    imported = set()
    for path in ROOT.glob("engine_worker/engines/vllm/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                imported.add(node.module)
            elif isinstance(node, ast.Import):
                imported.update(alias.name for alias in node.names)
    assert {name for name in imported if name.startswith("vllm")} == PUBLIC_MODULES
