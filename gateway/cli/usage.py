"""`headrace usage`."""

import contextlib
import json
import os
import sys
import time
from argparse import ArgumentTypeError, Namespace
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, get_args

import msgspec

from gateway.cli import times
from gateway.cli.admin_client import AdminClient, add_server_flags
from gateway.cli.output import Cell, as_csv, as_table, as_text_cell, write
from gateway.config.flags import CommandParser, with_dashes
from gateway.storage.files import disk_faults
from gateway.supervisor.state_folder import USAGE
from gateway.telemetry.usage import DAY, HOUR, Kind
from gateway.usage.report import UsageQuery, report
from gateway.usage.table import open_usage
from shared.errors import StartError

MAX_DAYS = 3660  # each month is a request, even an empty one

_DESCRIPTION = """\
Report the requests and tokens that each key has used. Times are in UTC, and usage is kept by the
hour.

A TIME is today, yesterday, a date such as 2026-12-01, a month such as 2026-12, a time such as
2026-12-01T14:00, or so long ago, such as 12h or 7d. For yesterday alone:

  headrace usage --since yesterday --until today
"""
# From each grouping to the API's name for it, or to the form of its times.
_NAMED = {"key": "api_key_id", "model": "model", "class": "service_tier"}
_TIMED = {"month": "%Y-%m", "day": "%Y-%m-%d", "hour": "%Y-%m-%d %H:00"}
_CLASSES = {"default": "interactive", "flex": "bulk"}
_COUNTS = {
    "requests": "num_model_requests",
    "input_tokens": "input_tokens",
    "cached_tokens": "input_cached_tokens",
    "output_tokens": "output_tokens",
}

Json = dict[str, Any]
_ReadPage = Callable[[Kind, Json], Json]


def run_usage(arguments: list[str]) -> None:
    options = _parse(arguments)
    if options.state_dir:
        read_page: _ReadPage = partial(_from_folder, options.state_dir)
    else:
        variables = map(os.environ.get, ("HEADRACE_ADMIN_KEY", "HEADRACE_API_KEY"))
        key = options.admin_key or next(filter(None, variables), None)
        read_page = partial(_from_server, AdminClient(options.url, key))
    sums = defaultdict[tuple[str, ...], Counter[str]](Counter)
    for start, result in _results(read_page, options):
        group = tuple(_label(by, start, result) for by in options.by)
        sums[group].update({name: result[field] for name, field in _COUNTS.items()})
    heads = [*options.by, *_COUNTS, "total_tokens"]
    rows = [[*group, *_cells(sums[group])] for group in sorted(sums)]
    if options.format == "json":
        write(json.dumps([dict(zip(heads, row, strict=True)) for row in rows]) + "\n")
    elif options.format == "csv":
        names = [place for place, by in enumerate(options.by) if by in _NAMED]
        write(as_csv(heads, [_with_text_cells(row, names) for row in rows]))
    else:
        until = "now" if options.until is None else times.shown(-(-options.until // HOUR) * HOUR)
        print(f"From {times.shown(options.since)} UTC until {until}", file=sys.stderr)
        if len(rows) > 1:
            blanks = [""] * (len(options.by) - 1)
            rows.append(["(all)", *blanks, *_cells(sum(sums.values(), Counter()))])
        heads = [head.replace("_", " ").upper() for head in heads]
        write(as_table(heads, rows) if rows else "There is no usage in this period.\n")


def _parse(arguments: list[str]) -> Namespace:
    parser = CommandParser("headrace usage", description=_DESCRIPTION)
    add = parser.add_argument
    month = times.shown(time.time(), "%Y-%m")
    add("--since", type=times.past, default=month, metavar="TIME", help="default: this month")
    add("--until", type=times.past, metavar="TIME", help="the end, which is left out")
    choices = ", ".join([*_NAMED, *_TIMED])
    add("--by", type=_groupings, default="key", metavar="LIST", help=f"of {choices} (default: key)")
    forms = parser.add_mutually_exclusive_group()
    for form in ("csv", "json"):
        forms.add_argument(
            f"--{form}",
            dest="format",
            action="store_const",
            const=form,
            help=f"print {form.upper()}",
        )
    add_server_flags(parser)
    options = parser.parse_args(list(map(with_dashes, arguments)))
    if options.until is not None and options.until <= options.since:
        since = times.shown(options.since)
        parser.error(f"--until is left out of the period, so it must be after --since, {since}")
    if options.since < time.time() - MAX_DAYS * DAY:
        parser.error(f"--since can be at most {MAX_DAYS} days ago")
    options.since = options.since // HOUR * HOUR
    return options


def _groupings(text: str) -> list[str]:
    words = list(dict.fromkeys(text.lower().replace(",", " ").split()))
    if not words or not set(words) <= {*_NAMED, *_TIMED}:
        raise ArgumentTypeError(f"{text!r} is not a list of {', '.join([*_NAMED, *_TIMED])}")
    return words


def _results(read_page: _ReadPage, options: Namespace) -> Iterator[tuple[int, Json]]:
    """Each with the start of its day or hour."""
    start, latest = options.since, int(time.time()) + DAY
    query: Json = {"start_time": start, "end_time": min(options.until or latest, latest)}
    query |= {"bucket_width": "1h", "limit": 168} if "hour" in options.by else {"limit": 31}
    query["group_by"] = [_NAMED[by] for by in options.by if by in _NAMED]
    for kind in get_args(Kind):
        page: Json = {"has_more": start < query["end_time"], "next_page": start}
        while page["has_more"]:
            page = read_page(kind, query | {"page": int(page["next_page"])})
            for bucket in page["data"]:
                yield from ((bucket["start_time"], result) for result in bucket["results"])


def _from_server(client: AdminClient, kind: Kind, query: Json) -> Json:
    return client.call("GET", f"/v1/organization/usage/{kind}", "data", params=query)


def _from_folder(state_folder: Path, kind: Kind, query: Json) -> Json:
    with disk_faults():
        if not (path := state_folder / USAGE).exists():
            raise StartError(f"no server has kept usage in {state_folder}")
        with contextlib.closing(open_usage(path)) as database:
            page = report(database, kind, UsageQuery(**query), None, time.time())
    return msgspec.json.decode(page, type=Json)


def _label(by: str, start: int, result: Json) -> str:
    if by in _TIMED:
        return times.shown(start, _TIMED[by])
    return _CLASSES[result[_NAMED[by]]] if by == "class" else str(result[_NAMED[by]])


def _cells(counts: Counter[str]) -> list[Cell]:
    return [*(counts[name] for name in _COUNTS), counts["input_tokens"] + counts["output_tokens"]]


def _with_text_cells(row: list[Cell], places: list[int]) -> list[Cell]:
    return [as_text_cell(str(cell)) if n in places else cell for n, cell in enumerate(row)]
