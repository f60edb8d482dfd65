import uvloop
from bench.workloads import Workload

from bench.load import run_load


def test_tokens_are_counted_in_both_modes(echo):
    for stream in (False, True):
        workload = Workload("test", concurrency=3, requests=7, max_tokens=5, stream=stream)
        result = uvloop.run(run_load(f"{echo.url}/v1/", workload, None, seed=0))
        assert (len(result.latencies), result.completion_tokens, result.errors) == (7, 35, {})


def test_refusals_are_errors_and_not_throughput(echo):
    workload = Workload("test", concurrency=2, requests=3, max_tokens=5, stream=True)
    result = uvloop.run(run_load(echo.url, workload, "another-model", seed=0))
    assert (result.requests_per_second, result.errors) == (0, {"HTTP 404": 3})


def test_a_stream_that_ends_in_an_error_is_an_error(echo, monkeypatch):
    body = {"messages": [{"role": "user", "content": "give up"}], "stream": True}
    monkeypatch.setattr(Workload, "bodies", lambda *_: [body])
    result = uvloop.run(run_load(echo.url, Workload("test", 1, 1, 5, stream=True), None, seed=0))
    assert result.errors == {"stream cut off": 1}
