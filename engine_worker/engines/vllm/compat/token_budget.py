"""Holds vLLM's scheduler to a token budget, by setting its limits each time that it schedules.

Its priorities order only the requests that wait: those that run are served first, whatever they
are, and none is evicted for a new one.

This wraps the scheduler that vLLM chose. `--scheduler-cls` would not serve: a subclass needs the
same private fields, and vLLM refuses the flag for models that have a scheduler of their own.
"""

from operator import attrgetter
from typing import Any

from vllm import SamplingParams
from vllm.v1.request import Request, RequestStatus

from engine_worker.engines.protocol import TokenBudget
from engine_worker.engines.vllm.compat.checks import require
from shared.priority import Priority

_READY = (RequestStatus.WAITING, RequestStatus.PREEMPTED)


class BudgetedScheduler:
    def __init__(self, scheduler: Any) -> None:
        require(scheduler, "max_num_scheduled_tokens", "max_num_active_reqs", "current_step")
        require(scheduler, "schedule", "requests", "running", "kv_cache_manager")
        require(scheduler.kv_cache_manager, "allocate_slots")
        probe = Request("probe", [0], SamplingParams(), None)
        require(probe, "priority", "is_prefill_chunk", "next_decode_eligible_step")
        self.interactive_lacks_memory = False  # in the last step
        self._scheduler = scheduler
        self._tokens = scheduler.max_num_scheduled_tokens
        self._sequences = scheduler.max_num_active_reqs
        self._budget: TokenBudget | None = None
        self._may_pause_bulk = True
        self._schedule = scheduler.schedule
        scheduler.schedule = self._schedule_within_budget

    def set(self, budget: TokenBudget | None) -> None:
        self._budget = budget
        self.interactive_lacks_memory = False

    def _schedule_within_budget(self, *args: Any, **kwargs: Any) -> Any:
        scheduler = self._scheduler
        scheduler.max_num_scheduled_tokens = self._tokens
        scheduler.max_num_active_reqs = self._sequences
        if self._budget is None or not (prefills := self._limit_bulk(self._budget)):
            return self._schedule(*args, **kwargs)
        output = self._schedule_and_watch_memory(*args, **kwargs)
        # A prefill can also wait for a KV connector, or for the encoder cache that bulk work
        # holds. Bulk work then has every other step, and so is neither idle nor in the way.
        is_served = any(request.request_id in output.num_scheduled_tokens for request in prefills)
        self._may_pause_bulk = (
            is_served or self.interactive_lacks_memory or not self._may_pause_bulk
        )
        return output

    def _limit_bulk(self, budget: TokenBudget) -> list[Any]:
        """Gives the interactive requests that need a prefill."""
        scheduler = self._scheduler
        interactive = [r for r in scheduler.requests.values() if r.priority < Priority.EXPRESS_BULK]
        running = [r for r in interactive if r.status == RequestStatus.RUNNING]
        ready = [r for r in interactive if _is_ready(r)]
        prefills = ready + [r for r in running if r.is_prefill_chunk]
        pauses_bulk = bool(prefills) and self._may_pause_bulk
        scheduler.running.sort(key=attrgetter("priority", "is_prefill_chunk"))
        if pauses_bulk or not budget.may_start:
            active = len(scheduler.running) + len(ready)
            scheduler.max_num_active_reqs = min(self._sequences, active)
        if pauses_bulk:
            after_this_step = scheduler.current_step + 2
            for request in scheduler.running[len(running) :]:
                request.next_decode_eligible_step = max(
                    request.next_decode_eligible_step, after_this_step
                )
        else:
            decodes = sum(1 + len(request.spec_token_ids) for request in running)
            scheduler.max_num_scheduled_tokens = min(self._tokens, decodes + budget.tokens)
        return prefills

    def _schedule_and_watch_memory(self, *args: Any, **kwargs: Any) -> Any:
        """For a request that already runs, vLLM evicts bulk work by itself."""
        cache = self._scheduler.kv_cache_manager
        allocate_slots = cache.allocate_slots

        def allocate(request: Any, *args: Any, **kwargs: Any) -> Any:
            blocks = allocate_slots(request, *args, **kwargs)
            if (
                blocks is None
                and request.priority < Priority.EXPRESS_BULK
                and request.status in _READY
            ):
                self.interactive_lacks_memory = True
            return blocks

        cache.allocate_slots = allocate
        try:
            return self._schedule(*args, **kwargs)
        finally:
            cache.allocate_slots = allocate_slots


def _is_ready(request: Any) -> bool:
    if request.status == RequestStatus.WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR:
        return bool(request.structured_output_request.is_grammar_ready)
    return request.status in _READY
