"""Each key's metrics, in Prometheus's text format.

With thousands of keys, prometheus_client would take most of a second to write these lines.
"""

from collections import defaultdict
from collections.abc import Iterator

from gateway.api.core.context import RequestContext
from gateway.api.ops.slices import in_slices
from gateway.batches.manager import BatchManager
from gateway.scheduler.tenant import Tenant
from gateway.storage.schema import Batch

_MEANINGS = {
    "key_open_requests": "Requests in progress.",
    "key_requests_total": "Requests let in.",
    "key_refusals_total": "Requests refused by a limit.",
    "key_prompt_tokens_total": "Prompt tokens.",
    "key_generation_tokens_total": "Tokens made.",
    "key_budget_tokens_left": "What is left of the tighter budget.",
    "batches_unfinished": "Batches that have not ended.",
    "batches_waiting": "Those of them that stand still.",
    "batch_rows_left": "Their rows that have no result.",
    "batch_rows_completed_total": "Rows that have an answer.",
    "batch_rows_failed_total": "Rows that have an error.",
}


async def key_metrics(context: RequestContext) -> bytes:
    manager, lines = context.app.batches, defaultdict[str, list[str]](list)
    batches = defaultdict[str, list[Batch]](list)
    for batch in manager.unfinished:
        batches[batch.owner].append(batch)
    async for tenants in in_slices(context.visible_tenants):
        for tenant in tenants:
            label = tenant.name.replace("\\", r"\\").replace("\n", r"\n").replace('"', r"\"")
            for name, value in _readings(tenant, batches.get(tenant.owner, []), manager):
                lines[name].append(f'headrace_{name}{{key="{label}"}} {value}.0\n')
    return "".join(_heading(name) + "".join(samples) for name, samples in lines.items()).encode()


def _readings(
    tenant: Tenant, batches: list[Batch], manager: BatchManager
) -> Iterator[tuple[str, int]]:
    yield "key_open_requests", tenant.open_requests + tenant.open_elsewhere
    yield "key_requests_total", tenant.requests
    yield "key_refusals_total", tenant.refusals
    yield "key_prompt_tokens_total", tenant.prompt_tokens
    yield "key_generation_tokens_total", tenant.generated_tokens
    if tenant.budgets:
        yield "key_budget_tokens_left", max(0, int(tenant.budgets.tokens_left()))
    if batches or tenant.completed_rows or tenant.failed_rows:
        yield "batches_unfinished", len(batches)
        yield "batches_waiting", sum(bool(manager.trouble_of(batch)) for batch in batches)
        yield "batch_rows_left", sum(batch.rows_left for batch in batches)
        yield "batch_rows_completed_total", tenant.completed_rows
        yield "batch_rows_failed_total", tenant.failed_rows


def _heading(name: str) -> str:
    kind = "counter" if name.endswith("_total") else "gauge"
    return f"# HELP headrace_{name} {_MEANINGS[name]}\n# TYPE headrace_{name} {kind}\n"
