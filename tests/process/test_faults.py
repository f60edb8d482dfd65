"""Faults that need no restart, and the death of the supervisor."""

import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from engine_worker.runtime.intake import LONG_PROMPT_CHARS
from gateway.supervisor.folders import socket_folders
from gateway.supervisor.state_folder import SHARED_MEMORY
from tests.support.asking import COMPLETIONS, ask, refusal
from tests.support.generate import ENDLESS_IDS, generate, held
from tests.support.readings import load
from tests.support.server import is_gone, wait_for

ENDLESS = {"prompt": "abc", "max_tokens": 900_000}


@pytest.mark.parametrize(
    "prompt", ["fault in prepare", "fault in stage", "fault in add", "give up"]
)
def test_one_requests_fault_is_its_own(echo, prompt):
    with echo.stream(COMPLETIONS, ENDLESS) as bystander:
        response = echo.http.post(COMPLETIONS, json={"prompt": prompt})
        assert (response.status_code, response.json()["error"]["code"]) == (500, "engine_error")
        assert ask(echo, prompt="ok", max_tokens=3).only.text == "oko"
        assert all("choices" in next(bystander) for _ in range(20))


def test_a_failed_stream_keeps_its_text_and_does_not_end_as_if_complete(echo):
    with echo.stream(COMPLETIONS, {"prompt": "give up"}) as events:
        text, error = events
    assert (text["choices"][0]["text"], text["choices"][0]["finish_reason"]) == ("g", None)
    assert error["error"]["code"] == "engine_error"


def test_requests_are_accepted_and_refused_in_the_middle_of_a_step(launch):
    server = launch("echo", "--step-seconds", "600").wait_until_ready()
    with server.stream(COMPLETIONS, ENDLESS), server.stream(COMPLETIONS, ENDLESS):
        assert refusal(server, prompt="a", max_tokens=10**7)["code"] == "context_length_exceeded"


def test_a_long_prompt_delays_no_other(launch):
    server = launch("echo").wait_until_ready()
    with server.send_raw(COMPLETIONS, {"prompt": "slow to prepare" + "." * LONG_PROMPT_CHARS}):
        for _ in range(5):
            assert ask(server, max_tokens=5).only.text == "Hello"


def test_an_abort_that_overtakes_slow_work_still_holds(launch, tmp_path):
    server = launch("echo", "--max-num-seqs", "1").wait_until_ready()
    slow = {**ENDLESS, "prompt": f"stage in {tmp_path}\n" + "." * LONG_PROMPT_CHARS}
    with server.send_raw(COMPLETIONS, slow):
        wait_for((tmp_path / "begun").exists)
    wait_for(lambda: load(server) == (0, 0))
    server.http.post("/tokenize", json={"prompt": "a"}).raise_for_status()  # it follows the abort
    (tmp_path / "may end").touch()
    wait_for((tmp_path / "ended").exists)
    for _ in range(3):  # the job would hold the only slot for minutes
        assert server.http.post(COMPLETIONS, json={"prompt": "a"}, timeout=30).status_code == 200


@pytest.mark.parametrize("state", ["loading", "stuck", "frozen"])
def test_a_killed_supervisor_leaves_nothing_behind(launch, tmp_path, state):
    gate = ["--gate", str(tmp_path / "never")] if state == "loading" else []
    server = launch("echo", "--child", "--records-in-memory", *gate).wait_until_listening()
    root = psutil.Process(server.process.pid)
    wait_for(lambda: any(child.name() == "sleep" for child in root.children(recursive=True)))
    family = root.children(recursive=True)
    folders = [
        f
        for place in (socket_folders(), SHARED_MEMORY)
        for f in place.glob(f"headrace-{root.pid}-*")
    ]
    if state != "loading":
        with server.wait_until_ready().stream(COMPLETIONS, {"prompt": "stuck in step"}):
            pass
    if state == "frozen":
        server.worker.send_signal(signal.SIGSTOP)
        server.front.suspend()
    root.kill()
    wait_for(lambda: all(map(is_gone, family)), 5)
    assert [folder.exists() for folder in folders] == [False, False]


def test_abort_keeps_the_tokens_so_far_and_reaches_an_unprepared_prompt(launch):
    server = launch("echo").wait_until_ready()
    slow = list(b"slow to prepare" + b"." * 9000)
    with ThreadPoolExecutor() as clients:
        running = clients.submit(generate, server, **ENDLESS_IDS, trace_id=7)
        unprepared = clients.submit(generate, server, prompt_token_ids=slow, trace_id=7)
        wait_for(lambda: server.http.get("/status").json()["keys"][0]["generated_tokens"] > 3)
        wait_for(lambda: held(server) == 2)
        assert server.http.post("/abort", json={"trace_id": 7}).json()["aborted"] == 2
    assert running.result()["text"] == [bytes(running.result()["token_ids"][0]).decode()]
    assert running.result()["text"][0].startswith("abca")
    assert (unprepared.result()["token_ids"], unprepared.result()["finish_reason"]) == (
        [[]],
        ["abort"],
    )
