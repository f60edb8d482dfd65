"""Parsing of the flags that the front passes on to an engine."""

import argparse
from typing import NoReturn

from shared.errors import StartError


def parse_flags(
    engine: str, parser: argparse.ArgumentParser, flags: list[str]
) -> argparse.Namespace:
    """A mistake becomes one line for the operator, in place of argparse's usage text and exit."""

    def refuse(message: str) -> NoReturn:
        raise StartError(f"{message} ({engine} engine; see `headrace serve --help`)")

    parser.error = refuse  # type: ignore[method-assign]
    parser.allow_abbrev = False
    args, unknown = parser.parse_known_args(flags)
    if unknown:
        # Without their values, as the flag may be a mistyped --api-key.
        names = [word.partition("=")[0] for word in unknown if word.startswith("--")]
        refuse(f"unrecognized arguments: {' '.join(names or unknown)}")
    return args
