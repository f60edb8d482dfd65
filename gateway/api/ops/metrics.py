"""GET /metrics. What vLLM also measures has vLLM's name.

Every label's values come from the server's settings, and none from a request.
"""

import itertools
import time
from collections.abc import Container, Iterable, Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Metric, ProcessCollector, generate_latest
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString
from starlette.requests import Request
from starlette.responses import Response

from gateway.api.core.context import RequestContext
from gateway.api.core.route import Access, route
from gateway.api.ops.key_metrics import key_metrics
from gateway.api.ops.status import CLASSES
from gateway.models.served_model import ServedModel
from gateway.scheduler.replica import ReplicaState
from gateway.telemetry.logs import dropped_lines
from gateway.telemetry.metrics import Histogram
from shared.wire import Drafts

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

# A name, its meaning, a value and labels. The name of a counter ends in _total.
_Reading = tuple[str, str, float | Histogram, dict[str, str]]

_MEASURES = {
    "vllm:prompt_tokens_total": ("prompt_tokens", "Tokens in accepted prompts."),
    "vllm:prefix_cache_queries_total": ("looked_up_tokens", "Prompt tokens looked up."),
    "vllm:prefix_cache_hits_total": ("cached_tokens", "Prompt tokens found in the cache."),
    "vllm:num_preemptions_total": ("preemptions", "Times that a sequence gave way to another."),
    "headrace_resumes_total": ("resumes", "Sequences taken back from a worker that is gone."),
    "vllm:time_to_first_token_seconds": ("first_token", "From arrival to the first token."),
    "vllm:inter_token_latency_seconds": ("gaps", "Between two outputs of a sequence."),
    "vllm:request_time_per_output_token_seconds": ("mean_gap", "A sequence's mean time a token."),
    "vllm:request_queue_time_seconds": ("queued", "From arrival until a worker had it to run."),
    "vllm:request_prefill_time_seconds": ("prefill", "From then to the first token."),
    "vllm:request_decode_time_seconds": ("decode", "From the first token to the last."),
    "vllm:request_inference_time_seconds": ("inference", "Prefill and decode together."),
    "vllm:e2e_request_latency_seconds": ("whole", "From arrival to the last token."),
    "vllm:request_prompt_tokens": ("prompt_length", "Lengths of prompts."),
    "vllm:request_generation_tokens": ("answer_length", "Lengths of answers."),
    "vllm:request_max_num_generation_tokens": ("longest_answer", "A prompt's longest answer."),
}


@route("GET", "/metrics", Access.METRICS, gives=("text/plain",))
async def export_metrics(context: RequestContext, request: Request) -> Response:
    """Give Prometheus's metrics."""
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    registry.register(_Readings(context))
    text = generate_latest(registry) + await key_metrics(context)
    return Response(text, headers={"content-type": CONTENT_TYPE})


class _Readings(Collector):
    def __init__(self, context: RequestContext) -> None:
        self._context = context

    def collect(self) -> Iterable[Metric]:
        families: dict[str, Metric] = {}
        for served in self._context.visible_models:
            of_adapters = _of_adapters(served, self._context.models)
            for reading in itertools.chain(_of_queue(served), _of_replicas(served), of_adapters):
                _add(families, reading, model_name=served.name)
        meaning = "Lines of the log that could not be written."
        dropped = dropped_lines() + self._context.app.supervisor.predecessors.dropped_lines
        _add(families, ("headrace_log_lines_dropped_total", meaning, dropped, {}))
        return families.values()


def _of_queue(served: ServedModel) -> Iterator[_Reading]:
    metrics, admission = served.dispatcher.metrics, served.dispatcher.admission
    for name, (attribute, meaning) in _MEASURES.items():
        yield name, meaning, getattr(metrics, attribute), {}
    yield "vllm:generation_tokens_total", "Tokens made.", sum(metrics.generated_tokens), {}
    running = sum(s.replica.load.running for s in served.replicas.handles if s.replica)
    slotless = max(0, sum(depth.jobs for depth in admission.depths) - running)
    yield "vllm:num_requests_waiting", "Sequences that have no slot.", slotless, {}
    for reason, count in metrics.finishes.items():
        yield "vllm:request_success_total", "Sequences ended.", count, {"finished_reason": reason}
    for reason, count in admission.refusals.items():
        yield "vllm:admission_rejections_total", "Full-queue refusals.", count, {"reason": reason}
    for name, depth, waiting, waits in zip(
        CLASSES, admission.depths, admission.waiting(), metrics.waits, strict=True
    ):
        labels = {"class": name}
        yield "headrace_queue_depth", "Sequences that wait in the front.", waiting, labels
        yield (
            "headrace_queue_tokens",
            "Prompt tokens not yet read.",
            depth.uncomputed_tokens,
            labels,
        )
        yield "headrace_queue_wait_seconds", "Time spent waiting in the front.", waits, labels


def _of_replicas(served: ServedModel) -> Iterator[_Reading]:
    meaning = "1 if it is unloaded on purpose, or is on its way there or back."
    yield "headrace_model_on_standby", meaning, served.dispatcher.is_on_standby, {}
    for handle in served.replicas.handles:
        labels, replica = {"engine": str(handle.status.number)}, handle.replica
        running, usage = (replica.load.running, replica.load.kv_usage) if replica else (0, 0)
        yield "vllm:num_requests_running", "Sequences that have a slot.", running, labels
        yield "vllm:kv_cache_usage_perc", "KV memory in use, from 0 to 1.", usage, labels
        yield (
            "headrace_replica_ready",
            "1 if it can serve.",
            handle.state is ReplicaState.READY,
            labels,
        )
        yield "headrace_restarts_total", "Workers replaced.", handle.status.restarts, labels
        yield (
            "headrace_worker_deaths_total",
            "Workers that died or hung.",
            handle.status.deaths,
            labels,
        )
        engine = handle.worker.capabilities if handle.worker else None
        if engine and engine.cache_config:
            yield "vllm:cache_config_info", "The cache's settings.", 1, engine.cache_config | labels
        if replica and replica.load.drafts:
            yield from _of_drafts(replica.load.drafts, labels)


def _of_drafts(drafts: Drafts, labels: dict[str, str]) -> Iterator[_Reading]:
    prefix, accepted = "vllm:spec_decode_num", drafts.accepted_by_position
    yield f"{prefix}_drafts_total", "Drafts checked.", drafts.count, labels
    yield f"{prefix}_draft_tokens_total", "Tokens in those drafts.", drafts.tokens, labels
    yield f"{prefix}_accepted_tokens_total", "Draft tokens accepted.", sum(accepted), labels
    for position, count in enumerate(accepted):
        at = labels | {"position": str(position)}
        yield f"{prefix}_accepted_tokens_per_pos_total", "The same, by position.", count, at


def _of_adapters(served: ServedModel, visible: Container[str]) -> Iterator[_Reading]:
    if (engine := served.dispatcher.capabilities) and engine.max_loras:
        running, waiting = (
            ",".join(name for name in served.adapters if name in used and name in visible)
            for used in served.dispatcher.adapters_in_use()
        )
        labels = {"running_lora_adapters": running, "waiting_lora_adapters": waiting}
        labels["max_lora"] = str(engine.max_loras)
        yield "vllm:lora_requests_info", "When these adapters were in use.", time.time(), labels


def _add(families: dict[str, Metric], reading: _Reading, **common: Any) -> None:
    name, meaning, value, labels = reading
    labels = common | labels
    if name not in families:
        kind = "counter" if name.endswith("_total") else "gauge"
        kind = "histogram" if isinstance(value, Histogram) else kind
        families[name] = Metric(name.removesuffix("_total"), meaning, kind)
    add = families[name].add_sample
    if not isinstance(value, Histogram):
        add(name, labels, float(value))
        return
    bounds = [*map(floatToGoString, value.bounds), "+Inf"]
    for bound, count in zip(bounds, itertools.accumulate(value.counts), strict=True):
        add(f"{name}_bucket", labels | {"le": bound}, count)
    add(f"{name}_count", labels, sum(value.counts))
    add(f"{name}_sum", labels, value.sum)
