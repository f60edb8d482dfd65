"""`headrace batch`, with its own engine and with a server."""

import re
import signal

import pytest

from bench.servers import SIMULATED
from tests.support.asking import CHAT
from tests.support.batch_command import OWN, QUICK, Command
from tests.support.batches import Batches, jsonl, row
from tests.support.server import Server, wait_for
from tests.support.smollm import MODEL

# Longer rows come first, so the results do not end in this order.
ROWS = [row(number, 300 - number % 300) for number in range(1200)]


@pytest.fixture
def command(tmp_path):
    command = Command(tmp_path)
    command.input.write_bytes(jsonl(ROWS))
    return command


def test_a_file_of_vllm_run_batch_with_its_flags_on_a_real_model(command):
    chat = {"messages": [{"role": "user", "content": "Hello"}], "max_completion_tokens": 5}
    rows = [
        {"custom_id": "chat", "method": "POST", "url": CHAT, "body": {"model": MODEL, **chat}},
        {"custom_id": "sound", "method": "POST", "url": "/v1/audio/translations", "body": {}},
    ]
    command.input.write_bytes(jsonl(rows))
    files = ("--max_model_len", "512", "-i", "in.jsonl", "--output_file", "out.jsonl")
    assert command.run("--engine", "portable", files=files) == 1
    answer, refusal = command.results()
    assert answer["response"]["body"]["choices"][0]["message"]["content"]
    assert (answer["error"], refusal["response"]["status_code"]) == (None, 404)
    assert "1 of 2 rows completed and 1 failed" in command.said
    assert "1 × route_not_found, first on line 2" in command.said


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL], ids=lambda how: how.name)
def test_the_same_command_carries_on(command, how):
    assert command.interrupt(how, *OWN) == {signal.SIGINT: 130, signal.SIGKILL: -9}[how]
    assert not command.output.exists()
    assert command.run(*OWN, "--enable-log-requests") == 0
    assert 0 < command.said.count("INFO Request") < len(ROWS)
    assert re.search(
        r"1200/1200 \[00:00 left, [\d,]+ in \+ [\d,]+ out tokens/s, \d+% cached", command.said
    )
    command.assert_whole(ROWS)


def test_an_unfinished_run_is_not_mixed_with_another(command):
    command.interrupt(signal.SIGTERM, *OWN)
    assert command.run(*OWN, "--model", "other") == 2
    command.input.write_bytes(jsonl(rows := [row("new")]))
    assert command.run(*OWN) == 2
    assert "unfinished run with other input" in command.said
    assert command.run(*OWN, "--overwrite") == 0
    command.assert_whole(rows)


def test_a_batch_that_fails_on_its_way_keeps_its_results(command):
    command.interrupt(signal.SIGINT, *OWN)
    requests, results = sorted(command.folder.glob("*.headrace/batches/files/*"))
    requests.unlink()
    assert command.run(*OWN) == 2
    assert f"The results so far are in {results.name}" in command.said
    assert results.read_bytes()


def test_with_a_server_it_outlasts_its_own_death_and_the_servers(command, tmp_path_factory):
    flags = ("sim", *QUICK, "--api-key", "k", "--state-dir", str(tmp_path_factory.mktemp("state")))
    with Server(*flags, "--max-num-seqs", "1", engine=SIMULATED) as server:  # too slow to finish
        api, remote = Batches(server.wait_until_ready(), "k"), ("--url", f"{server.url}/v1/")
        assert command.run(*remote) == 2
        assert "401" in command.said
        process = command.start(*remote, "--api-key", "k")
        wait_for(lambda: api.sdk.batches.list().data)
        process.kill()
        command.finish(process)
        process = command.start(*remote, "--api-key", "k")
        assert "Carrying on" in process.stdout.readline()
        server.process.kill()
    assert any("Trying again" in line for line in process.stdout)
    with Server(*flags, engine=SIMULATED, port=server.http.base_url.port) as server:
        assert command.finish(process) == 0
        command.assert_whole(ROWS)
        api = Batches(server.wait_until_listening(), "k")
        assert (len(api.sdk.batches.list().data), api.sdk.files.list().data) == (1, [])


def test_a_retry_runs_only_the_failed_rows_and_keeps_the_other_lines(command):
    command.input.write_bytes(jsonl(rows := [row("a"), row("b", prompt="x" * 99), row("c")]))
    assert command.run(*OWN, "--max-model-len", "50") == 1
    assert "cut off at the token limit: 2." in command.said
    before = command.results()
    command.input.write_bytes(jsonl(rows[1:]))
    assert command.run(*OWN, "--retry-failed") == 2
    assert ("not for rows of in.jsonl" in command.said, command.results()) == (True, before)
    command.input.write_bytes(jsonl(rows))
    for _ in range(2):  # the second has nothing to run
        assert command.run(*OWN, "--retry-failed") == 0
        assert command.results()[::2] == before[::2]
        command.assert_whole(rows)


def test_no_proxy_sees_what_is_for_a_server_on_this_machine(command, launch):
    server = launch("sim", *QUICK, engine=SIMULATED).wait_until_ready()
    command.input.write_bytes(jsonl(ROWS[:1]))
    command.environment |= {"http_proxy": "http://127.0.0.1:1", "no_proxy": ""}
    assert command.run("--url", server.url) == 0


def test_other_output_is_replaced_only_when_asked(command):
    command.input.write_bytes(jsonl(rows := ROWS[:2]))
    command.output.write_text("a week's work")
    assert command.run(*OWN) == 2
    assert ("--overwrite" in command.said, command.output.read_text()) == (True, "a week's work")
    assert command.run(*OWN, "--overwrite", files=("in.jsonl", "-o", "./in.jsonl")) == 2
    assert command.input.read_bytes() == jsonl(rows)
    assert command.run(*OWN, "--overwrite") == 0
    command.assert_whole(rows)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("none.jsonl", "-o", "out.jsonl"), "none.jsonl is missing"),
        (("bad.jsonl", "-o", "out.jsonl"), "line 2: The `custom_id` '\\x1b' is also on line 1"),
        (("in.jsonl", "-o", "none/out.jsonl"), "there is no folder"),
        (("in.jsonl", "-o", "."), "must be a plain file"),
        (("in.jsonl",), "-o"),
        (("in.jsonl", "bad.jsonl", "-o", "out.jsonl"), "there is one input file"),
        (("in.jsonl", "-o", "out.jsonl", "--max-file-bytes", "1k"), "--max-file-bytes"),
        (("in.jsonl", "-o", "out.jsonl", *OWN, "--max-batch-rows", "9"), "--max-batch-rows"),
        (("in.jsonl", "-o", "out.jsonl", "--url", "a", "--dtype", "b"), "cannot go with --url"),
        (("in.jsonl", "-o", "out.jsonl", *OWN, "--stepp", "1"), "--stepp"),
    ],
)
def test_what_cannot_run_says_why(command, arguments, cause):
    (command.folder / "bad.jsonl").write_bytes(jsonl([row("\x1b")] * 2))
    assert command.run(files=arguments) == 2
    assert cause in command.said.rpartition("headrace: error:")[2]
    assert not list(command.folder.glob("out.jsonl*"))
