"""Reads the values of flags."""

import argparse
import re
from collections.abc import Callable
from typing import Any, TypeVar
from urllib.parse import urlsplit

import msgspec

from bench.load.lengths import Lengths

T = TypeVar("T", int, float)


def within(kind: Callable[[str], T], lowest: T, highest: T) -> Callable[[str], T]:
    def read(text: str) -> T:
        try:
            if lowest <= (value := kind(text)) <= highest:
                return value
        except ValueError:
            pass
        what = "a whole number" if kind is int else "a number"
        raise argparse.ArgumentTypeError(
            f"must be {what} from {lowest:,} to {highest:,}, not {text!r}"
        )

    return read


count = within(int, 1, 1_000_000)
rate = within(float, 0.001, 1_000_000)


def seconds(text: str) -> float:
    if found := re.fullmatch(r"\s*(\d{1,6}(?:\.\d*)?|\.\d+)\s*(ms|s)\s*", text.lower()):
        return float(found[1]) / (1000 if found[2] == "ms" else 1)
    raise argparse.ArgumentTypeError(f"must have its unit, like 200ms or 1.5s, not {text!r}")


def lengths(text: str) -> Lengths:
    try:
        return Lengths.parse(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def json_object(text: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except msgspec.DecodeError as error:
        raise argparse.ArgumentTypeError(f"must be a JSON object: {error}") from None


def url(text: str) -> str:
    text = text.strip() if "://" in text else f"http://{text.strip()}"
    if not re.match(r"https?://[^/@]+(/|$)", text, re.IGNORECASE):
        raise argparse.ArgumentTypeError("must be http:// or https://, and hold no password")
    try:
        _ = urlsplit(text).port
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return text


def api_key(text: str) -> str:
    if not (text.isascii() and text.strip().isprintable()):
        raise argparse.ArgumentTypeError("has a character that no key can have")
    return text.strip()
