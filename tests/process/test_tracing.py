"""Spans, as a collector gets them."""

import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.asking import COMPLETIONS
from tests.support.server import Server, wait_for

PARENT = "00f067aa0ba902b7"


@pytest.fixture(scope="module")
def traced():
    spans = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/traces"
            body = self.rfile.read(int(self.headers["content-length"]))
            for source in ExportTraceServiceRequest.FromString(body).resource_spans:
                assert attributes(source.resource)["service.name"] == "headrace"
                spans.extend(span for scope in source.scope_spans for span in scope.spans)
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        flags = ["--otlp-traces-endpoint", f"127.0.0.1:{collector.server_port}"]
        with Server("echo", *flags, env={"OTEL_BSP_SCHEDULE_DELAY": "50"}) as server:
            server.spans = spans
            yield server.wait_until_ready()
        collector.shutdown()


def attributes(holder):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in holder.attributes}


def send(server, trace, sampled="01", **body):
    headers = {"traceparent": f"00-{trace:032x}-{PARENT}-{sampled}", "x-request-id": "mine"}
    server.http.post(COMPLETIONS, json={"prompt": "hush", **body}, headers=headers)


def spans_of(server, trace):
    """The request's own ends last, and comes first here."""

    def find():
        spans = [span for span in server.spans if int.from_bytes(span.trace_id) == trace]
        has_ended = any(span.name.startswith("POST") for span in spans)
        return has_ended and sorted(spans, key=lambda span: span.start_time_unix_nano)

    return wait_for(find)


@pytest.mark.parametrize("stream", [False, True])
def test_a_trace_goes_on_through_a_workers_death(traced, stream):
    send(traced, 1 + stream, max_tokens=8, stream=stream, cache_salt="die at 3")
    request, *phases = spans_of(traced, 1 + stream)
    assert (request.name, request.parent_span_id.hex()) == ("POST /v1/completions", PARENT)
    assert [span.name for span in phases] == ["queue", "prefill", "decode", "resume", "decode"]
    assert {span.parent_span_id for span in phases} == {request.span_id}
    assert attributes(phases[3])["headrace.attempt"] == 2
    assert attributes(phases[4])["gen_ai.usage.output_tokens"] == 8
    known = attributes(request)
    assert (known["headrace.request_id"], known["gen_ai.request.model"]) == ("mine", "echo")
    assert "hush" not in str([request, *phases])


def test_failures_are_marked_and_spans_have_a_limit(traced):
    send(traced, 3, sampled="00", max_tokens=1)
    send(traced, 4, prompt="fault in add")
    assert [span.status.code for span in spans_of(traced, 4)] == [2, 0, 2]
    assert not any(int.from_bytes(span.trace_id) == 3 for span in traced.spans)
    send(traced, 5, n=100, max_tokens=1, temperature=1)
    assert [span.name for span in spans_of(traced, 5)].count("queue") == 64


def test_a_server_without_the_flags_imports_neither_extra():
    check = "import sys, gateway.cli.serve, gateway.front.run; "
    check += "exit(bool({'opentelemetry', 'ray'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


def test_a_silent_collector_does_not_hold_up_the_exit(launch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        server = launch("echo", "--otlp-traces-endpoint", f"127.0.0.1:{silent.getsockname()[1]}")
        send(server.wait_until_ready(), 1, n=64, max_tokens=2, temperature=1)
        server.process.terminate()
        assert server.process.wait(9) == 0  # one try of the exporter takes ten seconds
