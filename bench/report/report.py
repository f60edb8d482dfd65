"""A benchmark's results, and the three forms that they are given in."""

import argparse
import importlib.util
import os
import platform
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import jinja2
import msgspec
from tabulate import tabulate

from bench.report.plots import Bars, Lines, as_svg

JSON_FORMAT = 1


@dataclass(frozen=True)
class Table:
    title: str
    rows: list[dict[str, str]]
    labels: int = 1  # the columns of words, which come before those of numbers

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(column for row in self.rows for column in row))

    def __str__(self) -> str:
        cells = [[_printable(row.get(name, "")) for name in self.columns] for row in self.rows]
        sides = ["left" if n < self.labels else "right" for n in range(len(self.columns))]
        return tabulate(cells, self.columns, "pipe", disable_numparse=True, colalign=sides)


@dataclass(frozen=True)
class Report:
    title: str
    tables: list[Table]
    results: Any  # all the figures, for JSON
    notes: list[str] = field(default_factory=list)
    plots: Sequence[Lines | Bars] = ()
    tested: dict[str, str] = field(default_factory=dict)  # what, how, and against which goal

    def __str__(self) -> str:
        tables = [f"{table.title}\n\n{table}" for table in self.tables if table.rows]
        tested = "\n".join(_printable(f"{name}: {text}") for name, text in self.tested.items())
        return "\n\n".join(filter(None, [tested, *tables, *map(_printable, self.notes)]))

    def json(self) -> bytes:
        whole = {"format": JSON_FORMAT, "title": self.title, **_setting(), "results": self.results}
        return msgspec.json.encode(whole) + b"\n"

    def html(self) -> str:
        pages = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
        return pages.get_template("report.html").render(report=self, as_svg=as_svg, **_setting())


def add_output_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("output").add_argument
    add("--json", type=_writable, metavar="FILE", help="write every figure here")
    add("--html", type=_page, metavar="FILE", help="write a report with plots here")


def publish(report: Report, args: argparse.Namespace) -> None:
    print(report)
    if args.json:
        args.json.write_bytes(report.json())
    if args.html:
        args.html.write_text(report.html(), encoding="utf-8")


def amount(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def duration(seconds: float) -> str:
    return f"{amount(1000 * seconds)} ms" if seconds < 1 else f"{amount(seconds)} s"


def _setting() -> dict[str, str]:
    return {
        "made": datetime.now(UTC).isoformat(timespec="seconds"),
        "machine": f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores",
    }


def _page(text: str) -> Path:
    if not importlib.util.find_spec("matplotlib"):
        raise argparse.ArgumentTypeError(
            "its plots need the `bench` extra: use `uv run --extra bench`, or "
            "`pip install matplotlib`"
        )
    return _writable(text)


def _writable(text: str) -> Path:
    """Checked first, so that a long run is not lost to a typing error."""
    path = Path(text).expanduser()
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"cannot write to {text}")
    return path


def _printable(text: str) -> str:
    """A server's words must not steer the terminal."""
    return "".join(char if char.isprintable() else " " for char in text)
