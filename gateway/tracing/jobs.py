"""A job's time as spans, one after another: queue, prefill, decode, and resume after a break."""

from opentelemetry.trace import Span, StatusCode, Tracer, set_span_in_context


class JobSpans:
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
