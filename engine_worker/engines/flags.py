"""Parsing of the flags that the front passes on to an engine."""

import argparse
import difflib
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
        message += f" ({engine} engine; see `headrace serve --help`)"
        for name in names[:1] if head == "unrecognized arguments" else ():
            for meant in difflib.get_close_matches(name, parser._option_string_actions, 1, 0.8):
                message += f". Did you mean {meant}?"
        raise StartError(message)

    parser.error = refuse  # type: ignore[method-assign]
    parser.allow_abbrev = False
    return parser.parse_args(flags)  # vLLM's reads dotted flags here, and not in `parse_known_args`
