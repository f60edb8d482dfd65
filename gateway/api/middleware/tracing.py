"""A span for each POST, which continues the client's `traceparent`."""

from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from gateway.telemetry.tracing import JobSpans, start_exporting

# A beam search has a job for each beam and token.
MAX_JOBS_PER_REQUEST = 64


class Tracing:
    """Leaves an `Observer` in the scope."""

    def __init__(self, app: ASGIApp, endpoint: str) -> None:
        self._app = app
        self._tracer = start_exporting(endpoint).get_tracer("headrace")
        self._propagator = TraceContextTextMapPropagator()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST":
            await self._app(scope, receive, send)
            return
        parent = self._propagator.extract(Headers(scope=scope))
        span = self._tracer.start_span("POST", parent, SpanKind.SERVER)
        if span.is_recording():
            scope["observer"] = _RequestSpans(self._tracer, span)
        try:
            await self._app(scope, receive, send)
        finally:
            _end(span, scope)


class _RequestSpans:
    def __init__(self, tracer: Tracer, span: Span) -> None:
        self._tracer = tracer
        self._span = span
        self._jobs = 0

    def name_model(self, model: str) -> None:
        if self._span.is_recording():  # a response in the background outlives its request
            self._span.set_attribute("gen_ai.request.model", model)

    def follow(self, index: int) -> JobSpans | None:
        self._jobs += 1
        if self._jobs > MAX_JOBS_PER_REQUEST:
            return None
        return JobSpans(self._tracer, self._span, index)


def _end(span: Span, scope: Scope) -> None:
    if (spec := scope.get("route")) and spec.summary:
        route = spec.path
        span.update_name(f"POST {route}")
        span.set_attribute("http.route", route)
    status = scope.get("status", 500)
    span.set_attributes(
        {
            "http.request.method": "POST",
            "http.response.status_code": status,
            "url.scheme": scope["scheme"],
            "client.address": scope["client"][0],
            "headrace.request_id": scope["request_id"],
        }
    )
    if status >= 500:
        span.set_status(StatusCode.ERROR)
    span.end()
