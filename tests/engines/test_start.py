"""How `headrace serve` starts, and how it declines to."""

import re
import shutil
import socket
from pathlib import Path

import psutil
import pytest

from tests.support.asking import ask, refusal
from tests.support.smollm import MODEL


def test_the_port_opens_while_the_model_loads(launch, tmp_path):
    gate = tmp_path / "gate"
    server = launch("echo", "--gate", str(gate)).wait_until_listening()
    assert server.http.get("/live").status_code == 200
    assert server.http.get("/health").status_code == 503
    assert refusal(server, 503)["code"] == "model_loading"
    gate.touch()
    assert server.wait_until_ready().http.get("/health").status_code == 200


def test_several_models_are_each_announced_and_health_names_them_to_a_key(launch, tmp_path):
    (config := tmp_path / "a.yaml").write_text(
        f"models: [{{model: a}}, {{model: b, gate: {tmp_path}/gate}}, {{model: c, fail-if: /}}]"
    )
    server = launch("--config", config, "--api-key", "k").wait_until_ready()
    assert re.search("a is ready at .*\n  a: ready\n  b: loading\n", server.log)
    (tmp_path / "gate").touch()
    server.wait_for_log("b: ready\n  c: failed, as cannot load 'c': the weights are gone")
    assert "Headrace is ready" not in server.log
    assert "models" not in server.http.get("/health").json()
    models = server.http.get("/health", headers={"authorization": "Bearer k"}).json()["models"]
    assert [tuple(model.values()) for model in models] == [
        ("a", "loaded"),
        ("b", "loaded"),
        ("c", "failed"),
    ]


def test_the_front_is_small_and_has_no_model_library(server):
    ask(server, max_tokens=1)
    maps = [*psutil.Process(server.process.pid).memory_maps(), *server.front.memory_maps()]
    assert not [m.path for m in maps if "torch" in m.path or "tokenizers" in m.path]
    assert any("torch" in m.path for m in server.worker.memory_maps())


def test_the_supervisor_and_the_front_together_idle_under_100_mib(launch):
    server = launch("echo").wait_until_ready()
    supervisor = psutil.Process(server.process.pid)
    own = {supervisor, *supervisor.children()} - {server.worker}
    assert sum(process.memory_info().rss for process in own) < 100 * 2**20


def test_auto_says_which_engine_it_took_and_why(launch, tmp_path):
    """As on a first start, the model is downloaded."""
    hub = {"HF_HUB_OFFLINE": "0", "HF_HUB_CACHE": str(tmp_path)}
    server = launch(engine="auto", env=hub).wait_until_ready()
    assert "Using the portable engine, as vLLM" in server.log
    assert "For another: headrace serve" in server.log
    assert server.http.get("/v1/models").json()["data"][0]["id"] == MODEL


def test_a_model_without_a_chat_template(launch):
    server = launch("distilbert/distilgpt2", engine="portable").wait_until_ready()
    assert "/v1/completions" in server.log
    assert "cannot chat. To chat, serve" in server.log
    assert "no chat template" in refusal(server)["message"]
    assert ask(server, prompt="one, two, three,", max_tokens=1).only.text == " four"


@pytest.mark.parametrize(("name", "cause"), [("vlm", "--engine"), ("no_such:Engine", "no_such")])
def test_a_wrong_engine(launch, name, cause):
    server = launch("echo", engine=name)
    assert cause in server.fatal_error()
    assert "Traceback" not in server.log


def test_a_busy_port(launch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        server = launch("echo", port=port)
        assert f"port {port}: Address already in use" in server.fatal_error()
    assert len(server.log.splitlines()) == 1


def test_a_worker_finds_the_programs_of_its_environment(launch):
    """vLLM looks for `ninja`, and a service manager activates no environment."""
    server = launch("echo", env={"PATH": "/usr/bin:/bin"}).wait_until_ready()
    assert shutil.which("headrace", path=server.worker.environ()["PATH"])


def test_the_users_own_shared_folder_is_not_imported(launch, tmp_path):
    (tmp_path / "shared").mkdir()
    (tmp_path / "shared" / "__init__.py").write_text("raise SystemExit('the wrong package')")
    assert ask(launch("echo", cwd=tmp_path).wait_until_ready(), max_tokens=5).only.text == "Hello"


def test_sockets_are_private_even_with_a_long_temporary_path(launch, tmp_path):
    deep = tmp_path / ("x" * 120)
    deep.mkdir()
    server = launch("echo", env={"TMPDIR": str(deep)}).wait_until_ready()
    [folder] = {Path(c.laddr).parent for c in server.worker.net_connections("unix") if c.laddr}
    assert folder.stat().st_mode & 0o777 == 0o700
