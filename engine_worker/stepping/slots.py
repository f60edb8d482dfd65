"""Decides which sequences have the engine's slots, and which give them up. It does no I/O."""

from collections import OrderedDict

from engine_worker.stepping.sequence import Sequence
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


class SlotAllocator:
    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._spare = max(1, slots // SLOTS_PER_SPARE) if slots > 1 else 0
        self._sequences: dict[int, Sequence] = {}  # by id, like the two below
        self._waiting = {priority: OrderedDict[int, Sequence]() for priority in Priority}
        self._running = {priority: dict[int, Sequence]() for priority in Priority}

    def __len__(self) -> int:
        return len(self._sequences)

    @property
    def has_interactive(self) -> bool:
        priorities = (Priority.EXPRESS, Priority.INTERACTIVE)
        return any(self._running[priority] or self._waiting[priority] for priority in priorities)

    @property
    def bulk(self) -> list[Sequence]:
        """Those with a slot."""
        return [sequence for priority in _BULK for sequence in self._running[priority].values()]

    def join(self, sequence: Sequence) -> None:
        self._sequences[sequence.seq_id] = sequence
        self._waiting[sequence.priority][sequence.seq_id] = sequence

    def leave(self, seq_id: int) -> Sequence | None:
        """The sequence, if it had a slot."""
        if (sequence := self._sequences.pop(seq_id, None)) is None:
            return None
        self._waiting[sequence.priority].pop(seq_id, None)
        return self._running[sequence.priority].pop(seq_id, None)

    def rearrange(self, keeps_spare: bool) -> tuple[list[Sequence], list[Sequence]]:
        """Those that lose their slots, and those that get one."""
        preempted, started = [], []
        free = self._slots - sum(map(len, self._running.values()))
        for priority, waiting in self._waiting.items():
            while waiting:
                if free > (self._spare if keeps_spare and priority.is_bulk else 0):
                    free -= 1
                elif victim := self._newest(_MAY_PREEMPT[priority]):
                    self.leave(victim.seq_id)
                    preempted.append(victim)
                else:
                    break
                seq_id, sequence = waiting.popitem(last=False)
                self._running[priority][seq_id] = sequence
                started.append(sequence)
        return preempted, started

    def give_up_memory(self) -> list[Sequence]:
        """One bulk sequence that holds some: the newest that is decoding, or else the oldest."""
        bulk = self.bulk
        victims = [sequence for sequence in bulk if not sequence.is_prefilling][-1:] or bulk[:1]
        for victim in victims:
            self.leave(victim.seq_id)
        return victims

    def _newest(self, priorities: tuple[Priority, ...]) -> Sequence | None:
        """It has the least work to lose."""
        return next(
            (s for priority in priorities for s in reversed(self._running[priority].values())), None
        )
