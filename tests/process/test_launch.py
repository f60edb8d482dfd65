"""`headrace launch`, with a script that reports what it was given in each agent's place."""

import json
import os
import subprocess
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.server import Server

KEY, NAME = "k-51d0a9", """it's/a "模型" $(x)"""
REPORT = "import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ)])); sys.exit(7)"


@pytest.fixture(scope="module")
def keyed():
    with Server("echo", "--served-model-name", NAME, "--api-key", KEY) as server:
        yield server.wait_until_ready()


@pytest.fixture
def run(tmp_path):
    for agent in ("claude", "codex"):
        (tmp_path / agent).write_text(f"#!{sys.executable}\n{REPORT}")
        (tmp_path / agent).chmod(0o755)

    def run(*words, shell=False, **variables):
        environment = {"PATH": f"{tmp_path}:{os.defpath}", "HEADRACE_API_KEY": KEY, **variables}
        launch = [Path(sys.executable).with_name("headrace"), "launch"]
        command = ["sh", "-c", *words] if shell else [*launch, *words]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    return run


def test_claude_gets_the_model_and_its_context_and_no_other_servers_secret(keyed, run):
    others = {"ANTHROPIC_API_KEY": "theirs", "CLAUDE_CODE_USE_BEDROCK": "1"}
    done = run("claude", "--url", f"{keyed.url}/v1/", "--", "--model", "a b", **others)
    arguments, given = json.loads(done.stdout)
    assert (done.returncode, arguments) == (7, ["--model", "a b"])
    names = ("ANTHROPIC_BASE_URL", "ANTHROPIC_MODEL", "ANTHROPIC_AUTH_TOKEN")
    assert [given[name] for name in names] == [keyed.url, NAME, KEY]
    assert given["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] == "1000000"
    assert not others.keys() & given.keys()


def test_codex_gets_them_as_toml_and_the_key_stays_off_the_command_line(keyed, run):
    arguments, given = json.loads(run("codex", "--url", keyed.url).stdout)
    settings = tomllib.loads("\n".join(arguments[1::2]))
    provider = settings["model_providers"][settings["model_provider"]]
    assert (settings["model"], settings["model_context_window"]) == (NAME, 1_000_000)
    assert (provider["base_url"], given[provider["env_key"]]) == (f"{keyed.url}/v1", KEY)
    assert KEY not in str(arguments)


@pytest.mark.parametrize("agent", ["claude", "codex"])
def test_the_printed_command_does_the_same_and_shows_no_key(keyed, run, agent):
    words, others = ["--url", keyed.url, "--", "-c", "a'b"], {"ANTHROPIC_API_KEY": "theirs"}
    printed = run(agent, "--print", *words, **others).stdout
    assert KEY not in printed
    direct, by_shell = run(agent, *words, **others), run(printed, shell=True, **others)
    (arguments, given), (same_arguments, from_shell) = map(
        json.loads, (direct.stdout, by_shell.stdout)
    )
    assert (same_arguments, from_shell) == (arguments, given | {"PWD": from_shell["PWD"]})


@pytest.mark.parametrize(
    ("words", "variables", "advice"),
    [
        ([], {"HEADRACE_API_KEY": ""}, "Set HEADRACE_API_KEY"),
        ([], {"PATH": "/nowhere"}, "npm install --global @openai/codex"),
        (["--model", "other"], {}, "does not exist"),
        (["exec"], {}, "go after --"),
        ([f"--api-key={KEY}"], {}, "set HEADRACE_API_KEY"),
        (["--url", f"http://me:{KEY}@127.0.0.1:9"], {}, "set HEADRACE_API_KEY"),
    ],
)
def test_a_mistake_gets_advice_and_no_agent(keyed, run, words, variables, advice):
    done = run("codex", "--url", keyed.url, *words, **variables)
    assert (done.returncode, done.stdout) == (1, "")
    assert advice in done.stderr
    assert KEY not in done.stderr


def test_it_waits_for_a_model_that_is_loading(launch, run, tmp_path):
    server = launch("echo", "--gate", gate := tmp_path / "gate").wait_until_listening()
    with ThreadPoolExecutor() as threads:
        launching = threads.submit(run, "codex", "--url", server.url)
        server.wait_for_log("/v1/chat/completions 503")
        gate.touch()
    assert (launching.result().returncode, launching.result().stderr) == (
        7,
        "Waiting for the model to load.\n",
    )
