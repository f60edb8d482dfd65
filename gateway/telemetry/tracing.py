"""OpenTelemetry spans. Only a server with --otlp-traces-endpoint imports this."""

import atexit
import threading

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import Span, StatusCode, Tracer, set_span_in_context

from gateway import VERSION

FLUSH_SECONDS = 3


def start_exporting(endpoint: str) -> TracerProvider:
    own = Resource({"service.name": "headrace", "service.version": VERSION})
    resource = Resource.create()
    if _is_unnamed(resource):  # by OTEL_SERVICE_NAME or OTEL_RESOURCE_ATTRIBUTES
        resource = resource.merge(own)
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint)))
    _flush_at_exit(provider)
    return provider


def _flush_at_exit(provider: TracerProvider) -> None:
    """The provider's own way waits half a minute for a silent collector."""
    is_exiting = threading.Event()

    def flush() -> None:
        is_exiting.wait()
        provider.shutdown()

    (thread := threading.Thread(target=flush, name="last spans", daemon=True)).start()
    atexit.register(thread.join, FLUSH_SECONDS)
    atexit.register(is_exiting.set)  # the last to be registered runs first


def _is_unnamed(resource: Resource) -> bool:
    return str(resource.attributes["service.name"]).startswith("unknown_service")


class JobSpans:
    """A job's time as spans, one after another: queue, prefill, decode, and any resume."""

    def __init__(self, tracer: Tracer, request: Span, index: int) -> None:
        self._tracer = tracer
        self._parent = set_span_in_context(request)
        self._index = index
        self._phase = "queue"
        self._span = self._start("queue")

    def on_start(self, attempt: int) -> None:
        if self._phase == "queue":
            self._enter("prefill")
        else:
            self._span.set_attribute("headrace.attempt", attempt)

    def on_tokens(self) -> None:
        self._enter("decode")

    def on_release(self) -> None:
        self._enter("resume")

    def on_end(self, outcome: str, prompt_tokens: int, generated_tokens: int) -> None:
        self._span.set_attributes(
            {
                "gen_ai.response.finish_reasons": [outcome],
                "gen_ai.usage.input_tokens": prompt_tokens,
                "gen_ai.usage.output_tokens": generated_tokens,
            }
        )
        if outcome == "error":
            self._span.set_status(StatusCode.ERROR)
        self._span.end()

    def _enter(self, phase: str) -> None:
        if self._phase != phase:
            self._span.end()
            self._phase, self._span = phase, self._start(phase)

    def _start(self, phase: str) -> Span:
        attributes = {"headrace.sequence": self._index}
        return self._tracer.start_span(phase, self._parent, attributes=attributes)
