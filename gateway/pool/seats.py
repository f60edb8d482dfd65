"""A replica's place in a pool, on this machine or another."""

from collections.abc import Sequence
from typing import Protocol

from gateway.queue.replica import Replica


class Seat(Protocol):
    number: int
    restarts: int
    deaths: int  # of workers that nobody had told to stop
    host: str | None  # none for this machine

    @property
    def state(self) -> str: ...

    @property
    def replica(self) -> Replica | None: ...


class Guest(Protocol):
    """Another machine, which supervises its own replicas."""

    name: str

    @property
    def seats(self) -> Sequence[Seat]: ...

    async def replace(self) -> None:
        """Raises `StartError` if a new worker fails."""
