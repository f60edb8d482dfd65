"""Decides which jobs have the engine's slots, and which give them up. It does no I/O."""

from collections import OrderedDict
from typing import Any, NamedTuple

from engine_worker.sequence import Attempt
from shared.rank import Rank

# While chats are about, bulk work leaves one slot in this many free.
SLOTS_PER_SPARE = 16

_BULK = (Rank.BULK, Rank.EXPRESS_BULK)
_MAY_PREEMPT = {
    Rank.OVERDUE: _BULK,
    Rank.EXPRESS: (*_BULK, Rank.INTERACTIVE),
    Rank.INTERACTIVE: _BULK,
    Rank.EXPRESS_BULK: (Rank.BULK,),
    Rank.BULK: (),
}


class Start(NamedTuple):
    key: int
    sequence: Attempt
    staged: Any


class Seating:
    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._spare = max(1, slots // SLOTS_PER_SPARE) if slots > 1 else 0
        self._starts: dict[int, Start] = {}  # by job, like the two below
        self._waiting = {rank: OrderedDict[int, Start]() for rank in Rank}
        self._seated = {rank: dict[int, Start]() for rank in Rank}

    def __len__(self) -> int:
        return len(self._starts)

    @property
    def has_chats(self) -> bool:
        ranks = (Rank.EXPRESS, Rank.INTERACTIVE)
        return any(self._seated[rank] or self._waiting[rank] for rank in ranks)

    @property
    def bulk(self) -> list[Start]:
        """Those with a slot."""
        return [start for rank in _BULK for start in self._seated[rank].values()]

    def clear(self) -> list[Start]:
        """Gives those that had a slot."""
        return list(filter(None, map(self.leave, list(self._starts))))

    def join(self, start: Start) -> None:
        self._starts[start.sequence.job] = start
        self._waiting[start.sequence.rank][start.sequence.job] = start

    def leave(self, job: int) -> Start | None:
        """Its start, if it had a slot."""
        if (start := self._starts.pop(job, None)) is None:
            return None
        self._waiting[start.sequence.rank].pop(job, None)
        return self._seated[start.sequence.rank].pop(job, None)

    def rearrange(self, keeps_spare: bool) -> tuple[list[Start], list[Start]]:
        """Those that lose their slots, and those that get one."""
        preempted, seated = [], []
        free = self._slots - sum(map(len, self._seated.values()))
        for rank, waiting in self._waiting.items():
            while waiting:
                if free > (self._spare if keeps_spare and rank.is_bulk else 0):
                    free -= 1
                elif victim := self._newest(_MAY_PREEMPT[rank]):
                    self.leave(victim.sequence.job)
                    preempted.append(victim)
                else:
                    break
                job, start = waiting.popitem(last=False)
                self._seated[rank][job] = start
                seated.append(start)
        return preempted, seated

    def give_up_memory(self) -> list[Start]:
        """One bulk job that holds some: the newest that is answering, or else the oldest."""
        bulk = self.bulk
        victims = [start for start in bulk if not start.sequence.is_reading][-1:] or bulk[:1]
        for victim in victims:
            self.leave(victim.sequence.job)
        return victims

    def _newest(self, ranks: tuple[Rank, ...]) -> Start | None:
        """It has the least work to lose."""
        return next((s for rank in ranks for s in reversed(self._seated[rank].values())), None)
