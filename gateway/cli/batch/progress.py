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
from gateway.cli.batch.client import ApiClient, RemoteBatch, Usage
from gateway.cli.batch.results import Tally
from gateway.storage.schema import NEXT, Problem
from shared.errors import StartError

POLL_SECONDS = 0.5
SECONDS_BETWEEN_LOG_LINES = 30
PROBLEMS_SHOWN = 10
_BAR = "{l_bar}{bar}| {n_fmt}/{total_fmt} [{remaining} left{postfix}]"


async def follow(client: ApiClient, batch: RemoteBatch) -> RemoteBatch:
    """Until it ends."""
    counts, trouble, start = batch.request_counts, None, None
    with _bar(counts.total, counts.completed + counts.failed) as bar:
        while batch.status in NEXT:
            await asyncio.sleep(POLL_SECONDS)
            batch = await client.retrieve(batch.id)
            if batch.errors and batch.errors != trouble and batch.status in NEXT:
                log.warning("Waiting: %s", describe(batch.errors.data[0]))
            counts, trouble = batch.request_counts, batch.errors
            news = counts.completed + counts.failed - bar.n
            figures = [_speed(start, batch.usage, time.time() - bar.start_t)] if start else []
            if news and not start:  # the time to load the model is no part of the rate
                start, bar.initial = batch.usage, bar.n + news
                bar.start_t = bar.last_print_t = time.time()
            if read := batch.usage.input_tokens:
                figures.append(
                    f"{batch.usage.input_tokens_details.cached_tokens / read:.0%} cached"
                )
            if counts.failed:
                figures.append(f"{counts.failed:,} failed")
            bar.set_postfix_str(", ".join(figures), refresh=False)
            bar.update(news)
    return batch


def _speed(start: Usage, now: Usage, seconds: float) -> str:
    read, written = now.input_tokens - start.input_tokens, now.output_tokens - start.output_tokens
    return f"{read / seconds:,.0f} in + {written / seconds:,.0f} out tokens/s"


@contextlib.contextmanager
def _bar(total: int, done: int) -> Iterator["tqdm[Never]"]:
    meter = partial(tqdm, total=total, initial=done, bar_format=_BAR, smoothing=0, miniters=0)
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


def describe(problem: Problem, unit: str = "line") -> str:
    """A message may quote a row, which must not reach the terminal as control codes."""
    message = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in problem.message)
    return f"{unit} {problem.line}: {message}" if problem.line else message


def cannot_run(path: Path, problems: list[Problem]) -> StartError:
    lines = [f"{path} cannot be run:", *map(describe, problems[:PROBLEMS_SHOWN])]
    return StartError("\n  ".join(lines + ["and more"] * (len(problems) > PROBLEMS_SHOWN)))


def summary(tally: Tally, batch: RemoteBatch | None, output: Path) -> str:
    """The rows are those of the whole output, and the tokens those of this batch."""
    failed, tokens = tally.failures.total(), ""
    if batch:
        usage = batch.usage
        tokens = (
            f", with {usage.input_tokens:,} prompt tokens and {usage.output_tokens:,} generated"
        )
    lines = [
        f"{tally.completed:,} of {tally.completed + failed:,} rows completed and {failed:,} failed"
        f"{tokens}."
    ]
    for code, count in tally.failures.most_common():
        lines.append(
            f"  {count:,} × {code}, first on {describe(tally.first_failures[code], tally.unit)}"
        )
    if tally.cut_off:
        lines.append(
            f"Completed rows whose answer was cut off at the token limit: {tally.cut_off:,}."
        )
    lines.append(f"The results are in {output}.")
    if failed:
        lines.append("To run only the failed rows again, add --retry-failed.")
    return "\n".join(lines)
