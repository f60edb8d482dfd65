"""`headrace doctor`, with engines that work and one that does not."""

import json
import re
from pathlib import Path

import pytest

from tests.support.server import Command, is_gone, wait_for

STATES = ["context", "seed", "penalties", "stop string", "grammar", "min_tokens", "tool call"]
CHECKS = [
    *("start", "chat", "logprobs", "structured output", "required tool call"),
    "automatic tool call",
    *(f"resume: {state}" for state in STATES),
    "chat beside bulk work",
]


@pytest.fixture
def doctor(tmp_path):
    def run(*arguments, engine="portable", **options):
        options |= {"engine": engine, "env": {"TMPDIR": str(tmp_path)}}
        with Command("doctor", *arguments, "--engine", engine, **options) as command:
            return command.process.wait(550), command.log

    return run


def statuses(report):
    return {check["name"]: check["status"] for check in report["checks"]}


def test_an_engine_passes_and_nothing_is_left(doctor, tiny, on_locked_vllm, tmp_path, engine):
    """The portable one runs in 16 bits, where a resumed answer need not be the same."""
    flags = ["--dtype", "bfloat16" if engine == "portable" else "float32", "--max-num-seqs", "8"]
    status, output = doctor(tiny.folder, *flags, "--json", **on_locked_vllm)
    report = json.loads(output)
    expected = dict.fromkeys(CHECKS, "passed") | {"automatic tool call": "skipped"}
    assert (status, report["passed"], statuses(report)) == (0, True, expected), output
    assert ("vllm" in report["versions"]) == (engine == "vllm")
    assert report["devices"]
    if engine == "vllm":
        assert re.search(r" (\d+) of the next \1 tokens are the same", output)
        assert re.search(r"came (\d+) times, and with no kill \1\.", output)
    assert not list(tmp_path.glob("headrace-*"))


def test_a_broken_resume_fails_and_each_line_says_how(doctor, tiny):
    broken = "tests.support.forgetful_engine:portable_engine"
    status, output = doctor(tiny.folder, engine=broken)
    causes = dict(re.findall(r"^FAILED +resume: (.+?)  +(.+)$", output, re.MULTILINE))
    # A stop string is the worker's own state, which this engine cannot lose.
    assert (status, causes.keys()) == (1, {*STATES} - {"stop string"}), output
    assert "does not follow from the tokens before the kill" in causes["context"]
    assert re.search(r"^passed +structured output", output, re.MULTILINE)
    log = Path(re.search("The log is in (.+)", output)[1])
    assert "ended with signal 9" in log.read_text()


def test_a_reranker_has_checks_of_its_own(doctor):
    status, output = doctor("cross-encoder/ms-marco-MiniLM-L6-v2", "--json")
    expected = dict.fromkeys(["start", "pooling", "resume"], "passed")
    assert (status, statuses(json.loads(output))) == (0, expected), output


def test_a_failed_start_is_a_failed_check(doctor):
    status, output = doctor("echo", "--json", engine="no_such:Engine")
    [check] = json.loads(output)["checks"]
    assert (status, check["name"], check["status"]) == (1, "start", "failed")
    assert "no_such" in check["detail"]


def test_an_interruption_leaves_nothing_behind(tmp_path):
    flags = ["--engine", "tests.support.echo_engine:EchoEngine", "--gate", tmp_path / "never"]
    with Command("doctor", "echo", *flags, env={"TMPDIR": str(tmp_path)}) as command:
        command.wait_for_log("Starting echo")
        [worker] = wait_for(lambda: command.workers)
        command.process.terminate()
        assert (command.process.wait(60), is_gone(worker)) == (130, True)
    assert not list(tmp_path.glob("headrace-*"))
