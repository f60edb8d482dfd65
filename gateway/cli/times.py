"""Reads times and lengths of time as people type them. A time without a zone is in UTC."""

import re
import time
from argparse import ArgumentTypeError
from datetime import UTC, datetime

from gateway.telemetry.usage import DAY, HOUR

_UNITS = {"": 1, "s": 1, "m": 60, "h": HOUR, "d": DAY, "w": 7 * DAY}
_LENGTH = re.compile(r"(\d{1,9}(?:\.\d+)?) ?([smhdw]?)")


def length(text: str) -> float:
    """In seconds."""
    if not (found := _LENGTH.fullmatch(text.strip().lower())):
        raise ArgumentTypeError(f"{text!r} is not a length of time, such as 90s, 15m, 24h or 7d")
    return float(found[1]) * _UNITS[found[2]]


def past(text: str) -> int:
    return _moment(text, -1, "today, yesterday, 2026-12-01, 2026-12, 2026-12-01T14:00 or 7d")


def future(text: str) -> int | None:
    if text.strip().lower() in ("never", "none"):
        return None
    return _moment(text, 1, "2027-03-31, 2027-03-31T18:00, 30d or never")


def shown(moment: float, form: str = "%Y-%m-%d %H:%M") -> str:
    return time.strftime(form, time.gmtime(moment))


def _moment(text: str, direction: int, examples: str) -> int:
    word, now = text.strip().lower(), int(time.time())
    today = now // DAY * DAY
    named = {"now": now, "today": today, "yesterday": today - DAY, "tomorrow": today + DAY}
    if word in named:
        return named[word]
    if (found := _LENGTH.fullmatch(word)) and found[2]:
        return max(0, now + direction * int(length(word)))
    try:
        moment = datetime.fromisoformat(re.sub(r"^(\d{4}-\d\d)$", r"\1-01", word.upper()))
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is not a time, such as {examples}") from None
    return max(0, int(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()))
