"""For replies that list every key, of which there may be thousands."""

import asyncio
from collections.abc import AsyncIterator
from typing import TypeVar

T = TypeVar("T")

SLICE_LENGTH = 200


async def in_slices(items: list[T]) -> AsyncIterator[list[T]]:
    """Streams get a turn between two slices."""
    for start in range(0, len(items), SLICE_LENGTH):
        if start:
            await asyncio.sleep(0)
        yield items[start : start + SLICE_LENGTH]
