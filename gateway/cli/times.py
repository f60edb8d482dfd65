"""Reads times and lengths of time as people type them. A time without a zone is in UTC."""

import re
import time
from argparse import ArgumentTypeError
from datetime import UTC, datetime

from gateway.telemetry.usage import DAY, HOUR

# There is no `m`, which some would mean as minutes, and others as months.
_UNITS = {"s": 1, "min": 60, "h": HOUR, "d": DAY, "w": 7 * DAY}
_LENGTH = re.compile(rf"(\d{{1,9}}(?:\.\d+)?) ?({'|'.join(_UNITS)})")
_LENGTHS = "a number with s, min, h, d or w after it"


def length(text: str) -> float:
    """In seconds."""
    if (word := text.strip().lower()) == "0":
        return 0
    if not (found := _LENGTH.fullmatch(word)):
        raise ArgumentTypeError(f"{text!r} is not a length of time, which is {_LENGTHS}")
    return float(found[1]) * _UNITS[found[2]]


def past(text: str) -> int:
    return _moment(text, -1, "today, yesterday, 2026-12-01, 2026-12 or 2026-12-01T14:00")


def future(text: str) -> int | None:
    if text.strip().lower() in ("never", "none"):
        return None
    return _moment(text, 1, "2027-03-31, 2027-03-31T18:00 or never")


def shown(moment: float, form: str = "%Y-%m-%d %H:%M") -> str:
    return time.strftime(form, time.gmtime(moment))


def _moment(text: str, direction: int, examples: str) -> int:
    word, now = text.strip().lower(), int(time.time())
    today = now // DAY * DAY
    named = {"now": now, "today": today, "yesterday": today - DAY, "tomorrow": today + DAY}
    if word in named:
        return named[word]
    if _LENGTH.fullmatch(word):
        return max(0, now + direction * int(length(word)))
    try:
        moment = datetime.fromisoformat(re.sub(r"^(\d{4}-\d\d)$", r"\1-01", word.upper()))
    except ValueError:
        raise ArgumentTypeError(
            f"{text!r} is not a time, such as {examples}, or {_LENGTHS}"
        ) from None
    return max(0, int(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()))
