"""Parsing of the flags that the front passes on to an engine."""

import argparse
from typing import NoReturn

from shared.errors import StartError


def parse_flags(
    engine: str, parser: argparse.ArgumentParser, flags: list[str]
) -> argparse.Namespace:
    """A mistake becomes one line for the operator, in place of argparse's usage text and exit."""

    def refuse(message: str) -> NoReturn:
        head, _, words = message.partition(": ")
        names = [word.partition("=")[0] for word in words.split() if word.startswith("--")]
        if head == "unrecognized arguments" and names:
            message = f"{head}: {' '.join(names)}"  # no values: it may be a mistyped --api-key
        raise StartError(f"{message} ({engine} engine; see `headrace serve --help`)")

    parser.error = refuse  # type: ignore[method-assign]
    parser.allow_abbrev = False
    return parser.parse_args(flags)  # vLLM's reads dotted flags here, and not in `parse_known_args`
