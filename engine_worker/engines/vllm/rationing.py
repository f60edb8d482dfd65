"""Holds vLLM's scheduler to a ration, by setting its limits before each step.

Its priorities order only the requests that wait: those that run are served first, whatever they
are, and none is evicted for a new one.
"""

from operator import attrgetter
from typing import Any

from vllm.v1.request import RequestStatus

from engine_worker.engines.protocol import Ration
from shared.rank import Rank

_READY = (RequestStatus.WAITING, RequestStatus.PREEMPTED)


class Rationing:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._tokens = scheduler.max_num_scheduled_tokens
        self._seats = scheduler.max_num_active_reqs
        self._readers: list[tuple[Any, int]] = []  # chats, and how far they were before the step

    @property
    def chat_lacks_memory(self) -> bool:
        """Whether chats had the last step to themselves, and none got any further."""
        return bool(self._readers) and all(
            request.status in _READY and request.num_computed_tokens <= before
            for request, before in self._readers
        )

    def apply(self, ration: Ration | None) -> None:
        scheduler = self._scheduler
        scheduler.max_num_scheduled_tokens = self._tokens
        scheduler.max_num_active_reqs = self._seats
        self._readers = []
        if ration is None:
            return
        chats = [r for r in scheduler.requests.values() if r.priority < Rank.EXPRESS_BULK]
        running = [r for r in chats if r.status == RequestStatus.RUNNING]
        ready = [r for r in chats if _is_ready(r)]
        readers = ready + [r for r in running if r.is_prefill_chunk]
        self._readers = [(request, request.num_computed_tokens) for request in readers]
        scheduler.running.sort(key=attrgetter("priority", "is_prefill_chunk"))
        if readers or not ration.may_start:
            scheduler.max_num_active_reqs = min(self._seats, len(scheduler.running) + len(ready))
        if readers:
            after_this_step = scheduler.current_step + 2
            for request in scheduler.running[len(running) :]:
                request.next_decode_eligible_step = max(
                    request.next_decode_eligible_step, after_this_step
                )
        else:
            for_chats = sum(1 + len(request.spec_token_ids) for request in running)
            scheduler.max_num_scheduled_tokens = min(self._tokens, for_chats + ration.tokens)


def _is_ready(request: Any) -> bool:
    if request.status == RequestStatus.WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR:
        return bool(request.structured_output_request.is_grammar_ready)
    return request.status in _READY
