"""Counts the tokens that long prompts have in one replica's KV cache, and each shared prefix once.

It is the front's estimate, by which jobs are held back. The engine still guards its own memory.
"""

import math
from collections import Counter
from dataclasses import dataclass

from gateway.scheduler.job import CHARS_PER_TOKEN, Job
from gateway.scheduler.prefixes import BLOCK_TOKENS
from gateway.scheduler.tenant import TenantUsage
from shared.prompts import TokenPrompt

# A shorter prompt is quickly computed again, so it is neither counted nor held back.
FEWEST_TOKENS = 512
# A prompt that is not cached may fill only this part, so that those that are have room to grow.
UNCACHED_PART = 0.9


@dataclass(slots=True, eq=False)
class _Context:
    usage: TenantUsage
    blocks: list[int]
    prompt_tokens: int
    answer: list[int]  # the job's own list, which grows

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + len(self.answer)

    @property
    def unshared_tokens(self) -> int:
        return self.tokens - BLOCK_TOKENS * len(self.blocks)


class KvMemory:
    def __init__(self, capacity: int) -> None:
        """A `capacity` of 0 is that of an engine that keeps no prefixes."""
        self._capacity = capacity
        self.refill_seconds = math.inf  # to compute all that it holds, at the best rate yet seen
        self._contexts: dict[int, _Context] = {}  # by job, which may have ended
        # Bulk work is preempted for interactive work, so only the second of these counts it.
        self._blocks = Counter[int](), Counter[int]()

    def __contains__(self, job_id: int) -> bool:
        return job_id in self._contexts

    def counts(self, job: Job) -> bool:
        return self._capacity > 0 and job.expected_prompt_tokens >= FEWEST_TOKENS

    def note_prefill(self, tokens: int, seconds: float) -> None:
        if tokens >= FEWEST_TOKENS:
            self.refill_seconds = min(self.refill_seconds, self._capacity * seconds / tokens)

    def add(self, job: Job) -> None:
        """Call it again once the job is prepared."""
        self.remove(job.id)
        if self.counts(job):
            usage, blocks = job.tenant_usage, job.blocks
            context = _Context(usage, blocks, _most_tokens(job), job.delivered_ids)
            self._contexts[job.id] = context
            for counts in self._blocks[usage.is_bulk :]:
                counts.update(blocks)

    def remove(self, job_id: int) -> None:
        if context := self._contexts.pop(job_id, None):
            for counts in self._blocks[context.usage.is_bulk :]:
                for block in context.blocks:
                    if (count := counts.pop(block)) > 1:
                        counts[block] = count - 1

    def admits(self, job: Job) -> bool:
        if not self.counts(job):
            return True
        usage, tokens = job.tenant_usage, _most_tokens(job)
        blocks = self._blocks[usage.is_bulk]
        others = [
            context
            for job_id, context in self._contexts.items()
            if job_id != job.previous_turn and context.usage.is_bulk <= usage.is_bulk
        ]
        needed = tokens - BLOCK_TOKENS * len(blocks.keys() & job.blocks)
        used = BLOCK_TOKENS * len(blocks) + sum([context.unshared_tokens for context in others])
        is_cached = job.previous_turn is not None or 2 * needed <= tokens
        fits = used + needed <= (1 if is_cached else UNCACHED_PART) * self._capacity
        return fits or not others or self._is_within_share(usage, tokens, others)

    def _is_within_share(self, usage: TenantUsage, tokens: int, others: list[_Context]) -> bool:
        rivals = {context.usage for context in others if context.usage.is_bulk == usage.is_bulk}
        if not rivals - {usage}:
            return False
        share = usage.tenant.weight / sum(rival.tenant.weight for rival in rivals | {usage})
        held = sum(context.tokens for context in others if context.usage is usage)
        return held + tokens <= share * UNCACHED_PART * self._capacity


def _most_tokens(job: Job) -> int:
    """Until it is prepared, each character may be a token, as in Chinese or in numbers."""
    is_exact = job.prepared or isinstance(job.source.content, TokenPrompt)
    return job.expected_prompt_tokens * (1 if is_exact else CHARS_PER_TOKEN)
