"""Keeps a request out of the engine until its adapter has one of the --max-loras slots.

vLLM would count such a request as ready and pass over it, so bulk work with the other adapters
could keep an interactive request waiting for ever. And before 0.33 it counts only the adapters of
the step in hand, so it would take in one too many while bulk work is paused. This does no I/O.
"""

from typing import Generic, TypeVar

from shared.priority import Priority

T = TypeVar("T")


class AdapterSlots(Generic[T]):
    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._admitted: dict[int, int] = {}  # the adapter, by sequence id
        self._waiting: dict[int, tuple[int, Priority, T]] = {}

    def add(self, seq_id: int, adapter: int, priority: Priority, request: T) -> None:
        self._waiting[seq_id] = adapter, priority, request

    def remove(self, seq_ids: list[int]) -> None:
        for seq_id in seq_ids:
            self._admitted.pop(seq_id, None)
            self._waiting.pop(seq_id, None)

    def admit(self) -> list[T]:
        """While an interactive request waits, no bulk one joins, so that a slot comes free."""
        if not self._waiting:
            return []
        loaded, admitted, is_draining = set(self._admitted.values()), [], False
        for seq_id, (adapter, priority, request) in sorted(
            self._waiting.items(), key=lambda w: w[1][1]
        ):
            if priority.is_bulk and is_draining:
                break
            if adapter in loaded or len(loaded) < self._slots:
                loaded.add(adapter)
                self._admitted[seq_id] = adapter
                del self._waiting[seq_id]
                admitted.append(request)
            elif not priority.is_bulk:
                is_draining = True
        return admitted
