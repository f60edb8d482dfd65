"""Sends spans to a collector, from a thread with a bounded queue."""

import atexit
import threading

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from gateway.version import VERSION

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
