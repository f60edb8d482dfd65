"""What the log holds, in which form, and where."""

import json
import os
import signal

from tests.support.asking import COMPLETIONS
from tests.support.server import wait_for


def entries(text):
    return [json.loads(line) for line in text.splitlines(keepends=True) if line.endswith("\n")]


def test_the_access_log_has_no_prompt_key_query_or_forged_line(launch):
    server = launch("echo", "--api-key", "sk-hush", "--log-level", "debug").wait_until_ready()
    server.http.headers["authorization"] = "Bearer sk-hush"
    server.http.get("/health")
    server.http.get("/a%0A2030-01-01%20ERROR%1B?key=sk-hush", headers={"authorization": "Bearer x"})
    body = {"prompt": "hush", "max_tokens": 3}
    server.http.post(COMPLETIONS, json=body, headers={"x-request-id": "mine"})
    line = r"INFO \[mine\] 127.0.0.1 key-1 POST /v1/completions 200 [\d.]+ s"
    server.wait_for_log(f"{line} model=echo input_tokens=4 cached_tokens=0 output_tokens=3\n")
    assert " - GET /a%0A2030-01-01%20ERROR%1B 401 " in server.log
    server.wait_for_log(r"DEBUG \[mine\] Job \d+ begins attempt 1, after 0 tokens")
    assert ("hush" in server.log, "GET /health" in server.log) == (False, False)


def test_the_access_log_can_be_turned_off(launch):
    for flag in ("--disable-uvicorn-access-log", "--log-level=warning"):
        with launch("echo", flag, "--log-file=") as server:
            server.http.base_url = server.wait_for_log(r"ready at (\S+)/v1")[1]
            assert server.http.get("/v1/models").is_success
            server.process.terminate()
            assert (server.process.wait(20), "GET" in server.log) == (0, False)


def test_every_line_is_json_and_an_id_links_front_and_worker(launch):
    server = launch("echo", "--log-format", "json").wait_until_ready()
    worker = server.worker
    for name, prompt in (("one", "fault in prepare"), ("two", "fault in add")):
        server.http.post(COMPLETIONS, json={"prompt": prompt}, headers={"x-request-id": name})
    wait_for(lambda: server.log.count('"request_id"') == 4)
    for name in ("one", "two"):
        own = {e["logger"]: e for e in entries(server.log) if e.get("request_id") == name}
        access, fault = own["headrace.access"], own["headrace.worker"]
        assert (access["pid"], access["status"]) == (server.front.pid, 500)
        assert (fault["pid"], fault["level"]) == (worker.pid, "ERROR")
        assert fault["exception"].endswith("RuntimeError: on purpose")

    worker.send_signal(signal.SIGSEGV)  # the interpreter itself then writes to standard error
    server.wait_for_log("has a new worker")
    plain = [e["message"] for e in entries(server.log) if e["logger"] == "headrace.engine"]
    assert "Fatal Python error: Segmentation fault" in plain


def test_a_failed_start_is_json_too(launch):
    server = launch("echo", "--log-format", "json", "--mistyped")
    last = json.loads(server.fatal_error())
    assert (last["level"], "--mistyped" in last["message"]) == ("CRITICAL", True)


def test_a_file_rotates_by_time_and_takes_the_workers_lines(launch, tmp_path):
    file = tmp_path / "headrace.log"
    for name in ("", ".2001-01-01", ".2001-01-02"):
        file.with_name(file.name + name).write_text("old")
    os.utime(file, (1_100_000_000,) * 2)
    server = launch("echo", "--log-file", file, "--log-keep", "2")
    server.http.base_url = server.wait_for_log(r"ready at (\S+)/v1")[1]
    server.http.post(COMPLETIONS, json={"prompt": "fault in add"}, headers={"x-request-id": "mine"})
    wait_for(lambda: "[mine] The engine could not start the request\nTraceback" in file.read_text())
    assert sorted(path.name[13:17] for path in tmp_path.iterdir()) == ["", "2001", "2004"]
    assert "INFO" not in server.log
    assert "cannot write --log-file" in launch("echo", "--log-file", tmp_path).fatal_error()
