"""The one pass over a batch's input before any of it runs."""

import asyncio
import functools
import threading
from pathlib import Path
from typing import BinaryIO

from gateway.batches.input import Row, model_of, scratch_database, validate
from gateway.batches.order import OrderPlanner
from gateway.batches.owner import Owner
from gateway.storage.schema import Batch, Place, Problem


def inspect(
    batch: Batch,
    path: Path,
    owner: Owner,
    max_rows: int,
    order: BinaryIO,
    is_abandoned: threading.Event,
) -> tuple[list[Problem], list[str]]:
    """Gives the input's faults and the models that it needs, and writes the order of its rows."""
    models: set[str | None] = set()
    defaults_for = functools.lru_cache(64)(owner.defaults_for)

    def check() -> None:
        if is_abandoned.is_set():
            raise asyncio.CancelledError

    def visit(place: Place, row: Row) -> None:
        check()
        planner.add(place, row)
        if asked := model_of(row):
            models.add(owner.model_for(asked))
        else:
            models.update(defaults_for(row.url or batch.endpoint, batch.default_model))

    with scratch_database() as scratch:
        planner = OrderPlanner(scratch, check)
        if not (problems := validate(path, max_rows, visit)):
            planner.write(order)
    return problems, sorted(filter(None, models))
