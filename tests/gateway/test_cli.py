from pathlib import Path

import pytest

from gateway.cli import DEFAULT_MODEL, parse_arguments


@pytest.mark.parametrize(
    ("line", "model", "flags"),
    [
        ("", DEFAULT_MODEL, ""),
        ("m --dtype half --port 1", "m", "--dtype half"),
        ("--port 1 m", "m", ""),
        ("--dtype half --max-num-seqs 4 m", "m", "--dtype half --max-num-seqs 4"),
        ("--tensor-parallel-size 2 --model m", "m", "--tensor-parallel-size 2"),
        ("--tensor-parallel-size 2", DEFAULT_MODEL, "--tensor-parallel-size 2"),
        ("my_model --download_dir=a_b", "my_model", "--download-dir=a_b"),
        ("m --hf-overrides.rope_theta 5 -tp 2", "m", "--hf-overrides.rope_theta 5 -tp 2"),
    ],
)
def test_the_model_and_the_engines_flags(line, model, flags):
    settings, _ = parse_arguments(["serve", *line.split()])
    assert (settings.engine.model, settings.engine.flags) == (model, flags.split())


def test_the_state_folder_is_per_user(monkeypatch):
    monkeypatch.delenv("XDG_STATE_HOME", raising=False)
    assert parse_arguments(["serve"])[0].state_dir == Path.home() / ".local/state/headrace"
    monkeypatch.setenv("XDG_STATE_HOME", "/state")
    assert parse_arguments(["serve"])[0].state_dir == Path("/state/headrace")


@pytest.mark.parametrize(
    ("line", "cause"),
    [("serve --port 70000", "--port"), ("serve a --model b", "two models"), ("srve", "srve")],
)
def test_a_mistake_is_one_line(capsys, line, cause):
    with pytest.raises(SystemExit, match="2"):
        parse_arguments(line.split())
    [message] = capsys.readouterr().err.splitlines()
    assert cause in message
