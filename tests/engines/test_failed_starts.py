"""A start that fails ends in one line with the cause and the next step, and no traceback."""

import http.server
import json
import threading

import pytest

from engine_worker.runtime.start_failures import explain
from tests.support.server import wait_for


def last_words(server):
    line = server.fatal_error()
    assert "Traceback" not in server.log
    return line


@pytest.fixture
def hub():
    """Makes a hub on loopback that refuses every file in one way."""

    def start(status, code):
        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                self.send_response(status)
                self.send_header("X-Error-Code", code)
                self.send_header("Content-Length", "0")
                self.end_headers()

            do_HEAD = do_GET  # noqa: N815

            def log_message(self, *_):
                pass

        servers.append(server := http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=server.serve_forever).start()
        return {"HF_HUB_OFFLINE": "0", "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}

    servers = []
    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def test_a_gated_model(launch, engine, hub):
    server = launch("org/gated", engine=engine, env=hub(403, "GatedRepo"))
    assert "Accept its terms at https://huggingface.co/org/gated" in last_words(server)


def test_a_name_that_the_hub_lacks(launch, hub):
    server = launch("models/lama", engine="portable", env=hub(404, "RepoNotFound"))
    assert "no such folder, and no such model on the hub" in last_words(server)


def test_no_network(launch, engine):
    hub = {"HF_HUB_OFFLINE": "0", "HF_ENDPOINT": "http://127.0.0.1:1"}
    server = launch("org/model", engine=engine, env=hub)
    assert "the hub cannot be reached" in last_words(server)
    assert "Retrying" not in server.log


@pytest.mark.parametrize(
    ("model", "advice"),
    [
        ("./none", "no such folder"),
        ("models/org/none", "no such folder"),
        ("https://huggingface.co/org/model/tree/main", "Try 'org/model'"),
        ("q4.gguf", "GGUF format"),
        ("empty", "has no config.json"),
    ],
)
def test_a_path_that_is_no_model(launch, tmp_path, model, advice):
    (tmp_path / "q4.gguf").write_bytes(b"GGUF\3\0\0\0\xff")
    (tmp_path / "empty").mkdir()
    assert advice in last_words(launch(model, engine="portable", cwd=tmp_path))


def test_a_model_larger_than_memory_is_refused_before_its_weights_are_read(launch, tmp_path):
    sizes = {"hidden_size": 2**16, "intermediate_size": 2**18, "num_attention_heads": 512}
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], **sizes}
    (tmp_path / "config.json").write_text(json.dumps(config))
    said = last_words(launch(tmp_path, "--device", "cpu", engine="portable"))
    assert "need 8,207.6 GiB in float32, and this machine has" in said
    assert said.endswith("Choose a smaller model")


def test_a_worker_that_is_killed_as_it_loads(launch, tmp_path):
    server = launch("echo", "--gate", tmp_path / "gate", "--disable-spare-worker")
    server.wait_until_listening()
    wait_for(lambda: server.workers)[0].kill()
    assert "runs out of memory" in last_words(server)


def test_an_engines_flag_is_named_with_its_file_and_its_likely_meaning(launch, tmp_path):
    (config := tmp_path / "a.yaml").write_text("step-secs: 1")
    said = last_words(launch("echo", "--config", config))
    assert said.endswith(f"Did you mean --step-seconds? `step-secs` is set in {config}.")


def test_a_fault_has_its_traceback_only_at_debug(launch):
    assert "--log-level debug" in last_words(launch("echo", "--cannot-step"))
    server = launch("echo", "--cannot-step", "--log-level", "debug")
    server.fatal_error()
    assert "Traceback" in server.log


@pytest.mark.parametrize(
    ("error", "advice"),
    [
        (OSError(28, "No space left on device"), "HF_HOME"),
        (RuntimeError("CUDA out of memory. Tried to allocate 2 GiB"), "--tensor-parallel-size"),
        (ValueError("Free memory on device cuda:0 (1/80 GiB) on {0}"), "--gpu-memory-utilization"),
        (RuntimeError("unable to mmap 9 bytes: Cannot allocate memory (12)"), "--dtype bfloat16"),
    ],
)
def test_a_cause_is_found_inside_another_error(error, advice):
    outer = RuntimeError("Engine failed")
    outer.__cause__ = error
    assert advice in explain(outer, "org/model")
