"""Keeps a conversation's room in the KV cache between its turns, if the next is likely to be soon.

When they do not all fit, first-come order would evict each just before it is needed again.
"""

import itertools
import math
from collections.abc import Hashable
from dataclasses import dataclass

from gateway.scheduler.job import Job
from gateway.scheduler.kv_memory import KvMemory
from gateway.scheduler.prefixes import BLOCK_TOKENS
from gateway.scheduler.tenant import TenantUsage

# A hold lasts for this many times the key's usual pause, within these limits.
HOLD_PER_PAUSE = 3
SHORTEST_HOLD_SECONDS, LONGEST_HOLD_SECONDS = 0.25, 5
SMOOTHING = 0.2
# A template may write the end of a prompt otherwise once it has been answered.
REWRITTEN_TOKENS = 16
MAX_TURNS = 4096
MAX_CANDIDATES = 64  # among turns whose prompts differ only in their last block


@dataclass(slots=True, eq=False)
class _Turn:
    job_id: int
    usage: TenantUsage
    memory: KvMemory
    names: list[Hashable]  # its last block, and its client's session id
    ending: list[int]  # what follows that block
    ended_at: float
    held_until: float
    is_first: bool


class Conversations:
    def __init__(self) -> None:
        self._turns: dict[int, _Turn] = {}  # that have just ended, by job and oldest first
        self._by_name: dict[Hashable, dict[int, _Turn]] = {}
        self._claimed: dict[int, KvMemory] = {}  # holds whose next turn is in the queue

    def end_turn(self, job: Job, memory: KvMemory, now: float) -> None:
        """For the last of a prompt's jobs to finish, once it has left that memory."""
        if not memory.counts(job) or not job.prepared or job.source.queue_context.is_batch_row:
            return
        usage, ids = job.tenant_usage, job.prepared.prompt_ids
        count = (len(ids) - REWRITTEN_TOKENS) // BLOCK_TOKENS
        names = [job.blocks[count - 1], *_session_of(job)]
        held_until = math.inf
        is_first = not job.source.is_later_turn
        is_expected = not is_first or usage.continued_share >= 0.5
        # With longer pauses, the engine would idle for longer than it takes to prefill them again.
        if is_expected and usage.pause_seconds < memory.refill_seconds:
            memory.add(job)
            seconds = max(SHORTEST_HOLD_SECONDS, HOLD_PER_PAUSE * usage.pause_seconds)
            held_until = now + seconds
        ending = ids[count * BLOCK_TOKENS : -REWRITTEN_TOKENS]
        turn = _Turn(job.id, usage, memory, names, ending, now, held_until, is_first)
        self._turns[job.id] = turn
        for name in names:
            self._by_name.setdefault(name, {})[job.id] = turn
        if len(self._turns) > MAX_TURNS:
            self._give_up(next(iter(self._turns.values())))

    def begin_turn(self, job: Job) -> None:
        """For a job that has just been prepared. It takes over the hold of the turn before it."""
        if not self._turns or not (turn := (extended := self._extended(job)) or self._named(job)):
            return
        self._forget(turn, was_continued=True)
        usage, pause = turn.usage, max(0, job.stats.arrived_at - turn.ended_at)
        usage.pause_seconds += SMOOTHING * (pause - usage.pause_seconds)
        job.source.is_later_turn = True
        if turn.job_id in turn.memory:
            job.previous_turn, self._claimed[turn.job_id] = turn.job_id, turn.memory
            if not extended:  # its history has been rewritten, so only its place is of use
                turn.memory.remove(turn.job_id)

    def release(self, job: Job) -> None:
        """The job has started or ended, or does not fit even with its hold."""
        if job.previous_turn is not None:
            self._claimed.pop(job.previous_turn).remove(job.previous_turn)
            job.previous_turn = None

    def expire(self, now: float) -> None:
        for turn in list(self._turns.values()):
            if now >= turn.ended_at + LONGEST_HOLD_SECONDS:
                self._give_up(turn)
            elif now >= turn.held_until:
                turn.memory.remove(turn.job_id)

    def _extended(self, job: Job) -> _Turn | None:
        """The turn whose prompt this one begins with."""
        assert job.prepared
        ids, blocks = job.prepared.prompt_ids, job.blocks
        for count in range(len(blocks), 0, -1):
            if turns := self._by_name.get(blocks[count - 1]):
                start = count * BLOCK_TOKENS
                for turn in itertools.islice(turns.values(), MAX_CANDIDATES):
                    end = start + len(turn.ending)
                    is_longer = len(ids) > end + REWRITTEN_TOKENS and ids[start:end] == turn.ending
                    if is_longer and turn.usage is job.tenant_usage:
                        return turn
        return None

    def _named(self, job: Job) -> _Turn | None:
        turns = (turn for name in _session_of(job) for turn in self._by_name.get(name, {}).values())
        return next(turns, None)

    def _give_up(self, turn: _Turn) -> None:
        self._forget(turn, was_continued=False)
        turn.memory.remove(turn.job_id)

    def _forget(self, turn: _Turn, was_continued: bool) -> None:
        if turn.is_first:
            turn.usage.continued_share += SMOOTHING * (was_continued - turn.usage.continued_share)
        del self._turns[turn.job_id]
        for name in turn.names:
            del self._by_name[name][turn.job_id]
            if not self._by_name[name]:
                del self._by_name[name]


def _session_of(job: Job) -> list[Hashable]:
    session = job.source.queue_context.session_hash
    return [] if session is None else [(job.tenant_usage, session)]
