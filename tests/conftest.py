import contextlib
import os
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
from hypothesis import settings

from tests.support import groups
from tests.support.namespaces import run_in_namespace
from tests.support.remote import Spread
from tests.support.server import CPU_VLLM, ECHO, ROOT, VLLM_V2, Server
from tests.support.smollm import MODEL, SLOTS

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=200)
settings.load_profile("seeded")

collect_ignore = ["engines/dry_vllm"]  # test_dry_vllm.py runs these where vLLM is installed


def leave_out(reason):
    """CI must never pass with tests left out for want of a program."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def pytest_configure(config):
    config.pluginmanager.register(groups)  # a conftest's own hooks miss a session's fixtures
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # the cores are shared between tests
    needs_models = not all(re.search(r"tests/(unit|api)\b", path) for path in config.args)
    if needs_models and not os.environ.get("HF_HUB_OFFLINE"):
        subprocess.run([sys.executable, "-m", "tests.support.hub"], cwd=ROOT, check=True)
    os.environ["HF_HUB_OFFLINE"] = "1"


def pytest_runtest_setup(item):
    for mark in item.iter_markers("needs"):
        if missing := [program for program in mark.args if not shutil.which(program)]:
            leave_out(f"{missing[0]} is not installed")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    return run_in_namespace(pyfuncitem) if pyfuncitem.get_closest_marker("own_network") else None


@pytest.fixture(scope="session")
def cpu_vllm():
    if not (CPU_VLLM / "bin" / "headrace").exists():
        leave_out("vLLM's CPU build is missing: run tests/vllm_cpu/install")


@pytest.fixture(scope="session")
def vllm_v2():
    if not (VLLM_V2 / "bin" / "headrace").exists():
        leave_out("the official vLLM is missing: run tests/vllm_cpu/install-v2")
    return VLLM_V2


@pytest.fixture(scope="session")
def agents():
    """The folder with the coding agents, and with a Python that has the agent libraries."""
    if not (ROOT / ".venv-agents/bin/codex").exists():
        leave_out("the agents are missing: run tests/agents/install")
    return ROOT / ".venv-agents/bin"


@pytest.fixture(scope="session")
def trl():
    """A Python that has current TRL."""
    if not (ROOT / ".venv-trl/bin/trl").exists():
        leave_out("TRL is missing: run tests/trainers/install")
    return ROOT / ".venv-trl/bin/python"


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The tiny model's `folder`, and the `model` as transformers runs it."""
    from tests.support.tiny_model import write_tiny_model

    folder = tmp_path_factory.mktemp("tiny")
    return SimpleNamespace(folder=str(folder), model=write_tiny_model(folder))


@pytest.fixture(scope="session", params=["portable", "vllm"])
def engine(request):
    if request.param == "vllm":
        request.getfixturevalue("cpu_vllm")
    return request.param


@pytest.fixture(scope="session")
def on_locked_vllm(engine, request):
    """Options for a command on `engine`, where vllm is the locked version and not the oldest."""
    locked = {"vllm": request.getfixturevalue("vllm_v2")} if engine == "vllm" else {}
    return {"engine": engine, **locked}


@pytest.fixture(scope="session")
def server(engine, tmp_path_factory):
    """Random weights under SmolLM2's name and tokenizer, for answers that need make no sense."""
    from tests.support.trainer import save_tiny_model

    flags = ["--served-model-name", MODEL, "--dtype", "float32", "--max-num-seqs", SLOTS]
    with Server(
        save_tiny_model(tmp_path_factory.mktemp("random")), *flags, engine=engine
    ) as running:
        yield running.wait_until_ready()


@pytest.fixture(scope="session")
def smollm(engine):
    """SmolLM2 itself, in float32."""
    flags = ["--dtype", "float32", "--max-num-seqs", "24", "--stall-timeout", "10"]
    with Server(MODEL, *flags, engine=engine) as running:
        yield running.wait_until_ready()


@pytest.fixture(scope="session")
def scripted(engine, tmp_path_factory):
    """A model that thinks, speaks and calls two tools, on each real engine."""
    from tests.support.scripted_model import SCRIPT, write_scripted_model

    folder = tmp_path_factory.mktemp("scripted")
    vocab_size = write_scripted_model(folder, SCRIPT)
    flags = ["--enable-auto-tool-choice", "--tool-call-parser=hermes", "--reasoning-parser=qwen3"]
    seamed = f"tests.support.seamed_engines:{engine}_engine"
    with Server(str(folder), *(flags if engine == "vllm" else []), engine=seamed) as server:
        server.last_id = vocab_size - 1
        yield server.wait_until_ready()


@pytest.fixture(scope="session")
def echo():
    """A shared server on the echo engine, for what does not depend on a model."""
    with Server("echo", engine=ECHO) as running:
        yield running.wait_until_ready()


@pytest.fixture
def launch():
    """Starts servers that one test has to itself."""
    with contextlib.ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(Server(*args, **options))


@pytest.fixture
def spread(tmp_path):
    """Starts fronts and remote workers that have each other's keys."""
    with contextlib.ExitStack() as stack:
        yield Spread(stack, tmp_path / "keys")


@pytest.fixture(scope="session")
def tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(MODEL)


@pytest.fixture(scope="session")
def reference():
    """The model of `server`, as transformers runs it."""
    from tests.support.trainer import tiny_model

    return tiny_model(0)


@pytest.fixture(scope="session")
def smollm_reference():
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
