"""Decides which jobs have the engine's slots, and which give them up. It does no I/O."""

from collections import OrderedDict
from typing import Any, NamedTuple

from engine_worker.processing.attempt import Attempt
from shared.priority import Priority

# While interactive requests are expected, bulk work leaves one slot in this many free.
SLOTS_PER_SPARE = 16

_BULK = (Priority.BULK, Priority.EXPRESS_BULK)
_MAY_PREEMPT = {
    Priority.OVERDUE: _BULK,
    Priority.EXPRESS: (*_BULK, Priority.INTERACTIVE),
    Priority.INTERACTIVE: _BULK,
    Priority.EXPRESS_BULK: (Priority.BULK,),
    Priority.BULK: (),
}


class Start(NamedTuple):
    seq_id: int
    sequence: Attempt
    staged: Any


class SlotAllocator:
    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._spare = max(1, slots // SLOTS_PER_SPARE) if slots > 1 else 0
        self._starts: dict[int, Start] = {}  # by job, like the two below
        self._waiting = {priority: OrderedDict[int, Start]() for priority in Priority}
        self._running = {priority: dict[int, Start]() for priority in Priority}

    def __len__(self) -> int:
        return len(self._starts)

    @property
    def has_interactive(self) -> bool:
        priorities = (Priority.EXPRESS, Priority.INTERACTIVE)
        return any(self._running[priority] or self._waiting[priority] for priority in priorities)

    @property
    def bulk(self) -> list[Start]:
        """Those with a slot."""
        return [start for priority in _BULK for start in self._running[priority].values()]

    @property
    def jobs(self) -> list[int]:
        """With a slot or without."""
        return list(self._starts)

    @property
    def adapters(self) -> set[str | None]:
        return {start.sequence.adapter_key for start in self._starts.values()}

    def join(self, start: Start) -> None:
        self._starts[start.sequence.job] = start
        self._waiting[start.sequence.priority][start.sequence.job] = start

    def leave(self, job: int) -> Start | None:
        """Its start, if it had a slot."""
        if (start := self._starts.pop(job, None)) is None:
            return None
        self._waiting[start.sequence.priority].pop(job, None)
        return self._running[start.sequence.priority].pop(job, None)

    def rearrange(self, keeps_spare: bool) -> tuple[list[Start], list[Start]]:
        """Those that lose their slots, and those that get one."""
        preempted, started = [], []
        free = self._slots - sum(map(len, self._running.values()))
        for priority, waiting in self._waiting.items():
            while waiting:
                if free > (self._spare if keeps_spare and priority.is_bulk else 0):
                    free -= 1
                elif victim := self._newest(_MAY_PREEMPT[priority]):
                    self.leave(victim.sequence.job)
                    preempted.append(victim)
                else:
                    break
                job, start = waiting.popitem(last=False)
                self._running[priority][job] = start
                started.append(start)
        return preempted, started

    def give_up_memory(self) -> list[Start]:
        """One bulk job that holds some: the newest that is decoding, or else the oldest."""
        bulk = self.bulk
        victims = [start for start in bulk if not start.sequence.is_prefilling][-1:] or bulk[:1]
        for victim in victims:
            self.leave(victim.sequence.job)
        return victims

    def _newest(self, priorities: tuple[Priority, ...]) -> Start | None:
        """It has the least work to lose."""
        return next(
            (s for priority in priorities for s in reversed(self._running[priority].values())), None
        )
