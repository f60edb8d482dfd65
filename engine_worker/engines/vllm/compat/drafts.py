"""Counts speculative decoding's drafts, which vLLM does only with all its other statistics."""

from typing import Any

from engine_worker.engines.vllm.compat.checks import require
from shared.wire import Drafts


class DraftCounter:
    def __init__(self, scheduler: Any) -> None:
        require(scheduler, "make_spec_decoding_stats", "num_spec_tokens")
        self._count = self._tokens = 0
        self._accepted = [0] * scheduler.num_spec_tokens
        scheduler.make_spec_decoding_stats = self._observe

    def totals(self) -> Drafts:
        return Drafts(self._count, self._tokens, list(self._accepted))

    def _observe(
        self, _: None, num_draft_tokens: int, num_accepted_tokens: int, **others: Any
    ) -> None:
        if not num_draft_tokens:
            return
        # vLLM 0.32 passes the tokens that a grammar has ruled out, to be taken off.
        invalid = others.get("num_invalid_spec_tokens") or {}
        self._count += 1
        self._tokens += num_draft_tokens - invalid.get(others.get("request_id"), 0)
        for position in range(min(num_accepted_tokens, len(self._accepted))):
            self._accepted[position] += 1
