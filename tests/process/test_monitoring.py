"""/metrics, /status and request ids."""

import re

import pytest

from bench.servers import SIMULATED
from tests.support.asking import COMPLETIONS, ask_whole
from tests.support.readings import load, reading, samples
from tests.support.server import CPU_VLLM, wait_for

SHORT = {"prompt": "abc", "max_tokens": 3}


def test_counters_agree_with_what_clients_were_told(launch):
    server = launch("simulated", engine=SIMULATED).wait_until_ready()
    usages = [ask_whole(server, prompt="x" * 40, max_tokens=5, n=n).usage for n in (1, 2)]
    assert [usage["total_tokens"] for usage in usages] == [45, 50]
    expected = {
        "vllm:prompt_tokens_total": 80,
        "vllm:generation_tokens_total": 15,
        "vllm:prefix_cache_queries_total": 120,
        "vllm:prefix_cache_hits_total": 64,
        "vllm:request_success_total": 3,
        "vllm:time_to_first_token_seconds_count": 3,
        "vllm:inter_token_latency_seconds_count": 12,
        "vllm:request_generation_tokens_sum": 15,
        "headrace_queue_wait_seconds_count": 3,
        "headrace_key_requests_total": 2,
        "headrace_key_prompt_tokens_total": 80,
        "headrace_key_generation_tokens_total": 15,
        "headrace_replica_ready": 1,
    }
    assert {name: reading(server, name) for name in expected} == expected
    buckets = [reading(server, "vllm:request_prompt_tokens_bucket", le=n) for n in ("20.0", "50.0")]
    assert buckets == [0, 3]
    whole, *phases = (
        reading(server, f"vllm:{name}_seconds_sum")
        for name in (
            "e2e_request_latency",
            *(f"request_{p}_time" for p in ("queue", "prefill", "decode")),
        )
    )
    assert whole == pytest.approx(sum(phases))
    assert server.http.head("/metrics").status_code == 200


def test_each_name_of_vllms_is_one_that_vllm_has(echo, cpu_vllm):
    [source] = CPU_VLLM.glob("lib/*/site-packages/vllm/v1/metrics/loggers.py")
    theirs = set(re.findall(r'"(vllm:\w+)"', source.read_text()))
    ours = {re.sub("_(total|bucket|count|sum)$", "", sample.name) for sample in samples(echo)}
    assert {name for name in ours if name.startswith("vllm:")} <= theirs


def test_no_request_adds_a_series(echo):
    before = [(sample.name, sample.labels) for sample in samples(echo)]
    for body in ({"model": "other"}, {**SHORT, "user": "u", "priority": 7, "service_tier": "flex"}):
        echo.http.post(COMPLETIONS, json=body)
    assert [(sample.name, sample.labels) for sample in samples(echo)] == before


def test_status_shows_the_queue_by_class(launch):
    server = launch("echo", "--max-num-seqs", "1").wait_until_ready()
    endless = {"prompt": "abc", "max_tokens": 900_000}
    with (
        server.stream(COMPLETIONS, endless) as events,
        server.stream(COMPLETIONS, {**endless, "service_tier": "flex", "n": 2}),
    ):
        next(events)
        wait_for(lambda: load(server) == (1, 2))
        status = server.http.get("/status").json()
    replica = {"state": "ready", "restarts": 0, "slots": 1, "running": 1, "kv_cache_usage": 0}
    replica["pid"] = server.worker.pid
    assert status["front"] == {"pid": server.front.pid, "draining": 0}
    [model] = status["models"]
    gaps, first = model.pop("inter_token_latency"), model.pop("time_to_first_token")
    assert (first["count"], gaps["count"]) == (1, model.pop("generated_tokens") - 1)
    assert first["seconds"] > 0
    assert model.pop("prefix_cache") == {"queries": 3, "hits": 0}
    assert status["models"] == [
        {
            "name": "echo",
            "names": ["echo"],
            "status": "ok",
            "tasks": ["chat", "completion"],
            "takes_images": True,
            "replicas": [replica],
            "interactive": {"waiting": 0, "started": 1, "queued_tokens": 0},
            "bulk": {"waiting": 2, "started": 0, "queued_tokens": 3},
            "requests": 2,
            "prompt_tokens": 6,
        }
    ]
    assert [(key["name"], key["open_requests"]) for key in status["keys"]] == [("anonymous", 2)]


@pytest.mark.parametrize(
    ("sent", "is_kept"), [("trace-1:a", True), ("", False), ("<b> x", False), ("a" * 129, False)]
)
def test_a_request_id_names_the_reply_and_its_answer(echo, sent, is_kept):
    response = echo.http.post(COMPLETIONS, json=SHORT, headers={"x-request-id": sent})
    given = response.headers["x-request-id"]
    assert given == sent if is_kept else re.fullmatch("[0-9a-f]{32}", given)
    assert response.json()["id"] == f"cmpl-{given}"
    assert echo.http.get("/nowhere").headers["x-request-id"] != given
