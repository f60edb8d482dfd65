"""The harness, against a server whose delays are known.

A busy machine can only add to a delay, so times have a firm lower bound and a generous upper one.
"""

import json
import subprocess
import sys
from dataclasses import replace

import pytest

from bench.load.lengths import Lengths
from bench.load.run import run_load
from bench.load.target import Target
from bench.load.workloads import Workload
from tests.support.server import CPU_VLLM, ROOT, vllm_environment
from tests.support.timed_server import TimedServer

SMALL = Workload("test", requests=6, concurrency=3, max_tokens=Lengths(10))


def bench(*arguments):
    command = [sys.executable, "-m", "bench", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


@pytest.mark.parametrize("processes", [1, 2])
def test_known_delays_are_reported(processes):
    with TimedServer(first=0.6, gap=0.3) as server:
        group = run_load(Target(server.url), SMALL, processes=processes).main
    # Ten tokens come in five events.
    known = {"first_token": 0.6, "gap": 0.3, "per_token": 1.2 / 9, "end_to_end": 1.8}
    for measure, seconds in known.items():
        assert 0.9 * seconds < group.latency[measure].median < 1.3 * seconds, measure
    assert (group.completion_tokens, group.events, group.prompt_tokens) == (60, 30, 42)
    assert 60 / 3.6 / 1.3 < group.per_second["token"] <= 60 / 3.59
    assert server.most_open == 3


@pytest.mark.parametrize("cap", [None, 1])
def test_in_an_open_loop_a_stall_counts_wherever_the_request_waits(cap):
    workload = replace(SMALL, rate=20, burstiness=0, concurrency=cap, stream=False)
    with TimedServer(first=0.5, slots=1) as server:
        group = run_load(Target(server.url), workload, goal={"end_to_end": 0.9}).main
    # The last is due 0.25 s after the first, and ends 3 s after that one began.
    assert 2.7 < group.latency["end_to_end"].percentiles[100] < 3.5
    assert (group.succeeded, group.within_goal, server.most_open) == (6, 1, cap or 6)


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        ("refuses", "HTTP 429"),
        ("drops", "stream cut off"),
        ("stops", "stream cut off"),
        ("fails", "error event"),
        ("babbles", "bad reply"),
        ("counts nothing", "no usage"),
        ("is slow", "timeout"),
    ],
)
def test_each_fault_is_an_error_of_its_kind_and_no_throughput(fault, kind):
    is_slow = kind == "timeout"
    with TimedServer(first=2 * is_slow, gap=0.02) as server:
        group = run_load(Target(server.url, fault, timeout=0.3 if is_slow else 60), SMALL).main
    assert (group.errors, group.per_second["token"], group.latency) == ({kind: 6}, 0, {})


def test_a_later_turn_has_the_earlier_ones_and_their_answers():
    with TimedServer() as server:
        run_load(Target(server.url), replace(SMALL, requests=1, turns=3, think_seconds=0.2))
    first, second, third = (body["messages"] for body in server.bodies)
    assert third[:3] == second == [*first, {"role": "assistant", "content": "ab" * 5}, third[2]]
    assert server.arrivals[2] - server.arrivals[0] > 0.39


def test_chats_beside_bulk_work_are_timed_apart_and_end_with_it():
    workload = replace(SMALL, stream=False, chats_beside=10, burstiness=0)
    with TimedServer(first=0.5) as server:
        bulk, chats = run_load(Target(server.url), workload, processes=2).groups
    assert [body.get("service_tier") for body in server.bodies].count("flex") == bulk.sent == 6
    assert 9 <= chats.succeeded <= 10 * bulk.seconds + 2


@pytest.mark.parametrize("route", ["chat", "completion"])
@pytest.mark.parametrize("stream", [False, True])
def test_headrace_is_counted_exactly(echo, route, stream):
    group = run_load(Target(f"{echo.url}/v1/"), replace(SMALL, route=route, stream=stream)).main
    assert (group.errors, group.completion_tokens) == ({}, 60)
    assert ("first_token" in group.latency) == stream


def test_the_command_writes_a_table_json_and_a_page_that_keeps_text_as_text(tmp_path):
    files = ["--json", tmp_path / "a.json", "--html", tmp_path / "a.html"]
    with TimedServer() as server:
        common = ["load", "--url", server.url, "--requests=4", "--api-key=secret", *files]
        done = bench(*common, "--max-first-token", "60s")
        [run] = json.loads((tmp_path / "a.json").read_text())["results"]
        assert (done.returncode, run["groups"][0]["within_goal"]) == (0, 4)
        assert "100.0%" in done.stdout
        assert "<svg" in (tmp_path / "a.html").read_text()
        refused = bench(*common, "--model", "refuses")
    page = (tmp_path / "a.html").read_text()
    assert (refused.returncode, server.keys) == (1, {"Bearer secret"})
    assert "HTTP 429" in refused.stdout
    assert "\x1b" not in refused.stdout
    assert "&lt;script&gt;Busy" in page
    assert "secret" not in page + (tmp_path / "a.json").read_text()


def test_a_sweep_finds_the_capacity_of_a_server(tmp_path):
    """It can end 20 requests a second. A trial is short, so a little more still meets the goal."""
    flags = ["--rate=16", "--burstiness=0", "--no-stream", "--trial=1s", "--max-end-to-end=500ms"]
    files = ["--json", tmp_path / "a.json", "--html", tmp_path / "a.html"]
    with TimedServer(first=0.1, slots=2) as server:
        done = bench("sweep", "--url", server.url, *flags, *files)
    assert done.returncode == 0, done.stderr
    assert 16 <= json.loads((tmp_path / "a.json").read_text())["results"]["highest_rate"] < 32


def test_compare_gives_headrace_vllm_and_the_bare_engine_the_same_work(
    cpu_vllm, tmp_path, monkeypatch
):
    monkeypatch.setenv("VLLM_CACHE_ROOT", vllm_environment(CPU_VLLM)["VLLM_CACHE_ROOT"])
    flags = ["--peer", "vllm", "bare", "--together", "--rounds=1", "--workload=chats"]
    sizes = ["--requests=4", "--concurrency=2", "--max-tokens=200"]
    files = ["--json", tmp_path / "a.json", "--html", tmp_path / "a.html"]
    done = bench("compare", *flags, *sizes, *files, "--", "--dtype=float32")
    assert done.returncode == 0, done.stdout + done.stderr
    measured = json.loads((tmp_path / "a.json").read_text())["results"]["measured"]["chats"]
    assert list(measured) == ["headrace", "vllm serve", "bare engine"]
    groups = [own["run"]["groups"][0] for [own] in measured.values()]
    assert {(group["completion_tokens"], group["prompt_tokens"]) for group in groups} == {
        (800, groups[0]["prompt_tokens"])
    }
    for [own] in measured.values():
        assert any(p["is_engine"] and p["cpu_seconds"] > 0 for p in own["processes"])
