import contextlib
import os

import pytest
from hypothesis import settings

from tests.support.server import CPU_VLLM, ECHO, Server
from tests.support.smollm import MODEL, SLOTS

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=200)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def cpu_vllm():
    if not (CPU_VLLM / "bin" / "headrace").exists():
        # CI must never pass with these tests left out.
        leave_out = pytest.fail if os.environ.get("CI") else pytest.skip
        leave_out("vLLM's CPU build is missing: run tests/vllm_cpu/install")


@pytest.fixture(scope="session", params=["portable", "vllm"])
def engine(request):
    if request.param == "vllm":
        request.getfixturevalue("cpu_vllm")
    return request.param


@pytest.fixture(scope="session")
def server(engine):
    """SmolLM2 in float32 on each real engine. An engine starts slowly, so tests share it."""
    flags = ["--dtype", "float32", "--max-num-seqs", str(SLOTS)]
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


@pytest.fixture(scope="session")
def tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(MODEL)


@pytest.fixture(scope="session")
def reference():
    """SmolLM2 as transformers itself runs it."""
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(1)
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
