"""Sends spans to a collector, from a thread with a bounded queue."""

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from gateway.version import VERSION


def start_exporting(endpoint: str) -> TracerProvider:
    """The provider sends what is left when the process exits."""
    own = Resource({"service.name": "headrace", "service.version": VERSION})
    resource = Resource.create()
    if _is_unnamed(resource):  # by OTEL_SERVICE_NAME or OTEL_RESOURCE_ATTRIBUTES
        resource = resource.merge(own)
    provider = TracerProvider(resource=resource)
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint)))
    return provider


def _is_unnamed(resource: Resource) -> bool:
    return str(resource.attributes["service.name"]).startswith("unknown_service")
