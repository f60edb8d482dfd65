"""What the command shows while it waits, and at its end."""

import asyncio
import contextlib
import io
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Never

from tqdm import tqdm

from gateway import log
from gateway.cli.batch.client import ApiClient, RemoteBatch
from gateway.storage.schema import NEXT, Problem
from shared.errors import StartError

POLL_SECONDS = 0.5
SECONDS_BETWEEN_LOG_LINES = 30
PROBLEMS_SHOWN = 10


async def follow(client: ApiClient, batch: RemoteBatch) -> RemoteBatch:
    """Until it ends."""
    counts, trouble, has_begun = batch.request_counts, None, False
    with _bar(counts.total, counts.completed + counts.failed) as bar:
        while batch.status in NEXT:
            await asyncio.sleep(POLL_SECONDS)
            batch = await client.retrieve(batch.id)
            if batch.errors and batch.errors != trouble and batch.status in NEXT:
                log.warning("Waiting: %s", describe(batch.errors.data[0]))
            counts, trouble = batch.request_counts, batch.errors
            news = counts.completed + counts.failed - bar.n
            if news and not has_begun:  # the time to load the model is no part of the rate
                has_begun, bar.initial = True, bar.n + news
                bar.start_t = bar.last_print_t = time.time()
            bar.set_postfix_str(f"{counts.failed} failed" if counts.failed else "", refresh=False)
            bar.update(news)
    return batch


@contextlib.contextmanager
def _bar(total: int, done: int) -> Iterator["tqdm[Never]"]:
    meter = partial(tqdm, total=total, initial=done, unit=" rows", smoothing=0, miniters=0)
    if sys.stderr.isatty():
        with meter(dynamic_ncols=True) as bar:
            yield bar
    else:
        with meter(file=_Lines(), mininterval=SECONDS_BETWEEN_LOG_LINES, ascii=True) as bar:
            yield bar


class _Lines(io.TextIOBase):
    """A log file cannot be redrawn."""

    def write(self, text: str) -> int:
        if text.strip():
            print(text.strip(), file=sys.stderr)
        return len(text)


def describe(problem: Problem) -> str:
    """A message may quote a row, which must not reach the terminal as control codes."""
    message = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in problem.message)
    return f"line {problem.line}: {message}" if problem.line else message


def cannot_run(path: Path, problems: list[Problem]) -> StartError:
    lines = [f"{path} cannot be run:", *map(describe, problems[:PROBLEMS_SHOWN])]
    return StartError("\n  ".join(lines + ["and more"] * (len(problems) > PROBLEMS_SHOWN)))


def summary(batch: RemoteBatch, failures: list[tuple[int, Problem]], output: Path) -> str:
    counts, usage = batch.request_counts, batch.usage
    lines = [
        f"{counts.completed:,} of {counts.total:,} rows completed and {counts.failed:,} failed, "
        f"with {usage.input_tokens:,} prompt tokens and {usage.output_tokens:,} generated.",
        *(f"  {count:,} × {first.code}, first on {describe(first)}" for count, first in failures),
        f"The results are in {output}.",
    ]
    return "\n".join(lines)
