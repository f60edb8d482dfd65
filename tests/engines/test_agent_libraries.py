"""`openai-agents` and `pydantic-ai`, as they come, each in the dialects that it speaks."""

import json
import subprocess

import pytest

from tests.support.forecaster_engine import FORECAST, FORECASTER
from tests.support.server import ROOT, Server
from tests.support.tiny_model import write_tiny_model

TEMPLATE = ROOT / "tests/engines/dry_vllm/templates/qwen3.jinja"


@pytest.fixture(scope="module")
def forecaster(tmp_path_factory):
    write_tiny_model(folder := tmp_path_factory.mktemp("model"), max_position_embeddings=8192)
    flags = ["--served-model-name", "demo/forecaster", "--chat-template", TEMPLATE]
    with Server(folder, *flags, engine=FORECASTER) as server:
        yield server.wait_until_ready()


@pytest.mark.parametrize(
    ("library", "api"),
    [
        *(("openai-agents", api) for api in ("responses", "chat")),
        *(("pydantic-ai", api) for api in ("responses", "chat", "messages")),
    ],
)
def test_a_run_with_a_tool_and_a_typed_result_whole_and_streamed(agents, forecaster, library, api):
    command = [agents / "python", ROOT / "tests/agents/libraries.py", library, api]
    done = subprocess.run(
        [*command, forecaster.url, "demo/forecaster"], env={}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert json.loads(done.stdout) == [["Oslo"] * 2, [FORECAST] * 2]
