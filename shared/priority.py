"""A job's place in the order in which a worker gives out its slots."""

from enum import IntEnum


class Priority(IntEnum):
    """Lower goes first. An express job is the only one that its key has running."""

    OVERDUE = 0  # bulk work that interactive work has kept from the engine for too long
    EXPRESS = 1
    INTERACTIVE = 2
    EXPRESS_BULK = 3
    BULK = 4

    @property
    def is_bulk(self) -> bool:
        return self >= Priority.EXPRESS_BULK
