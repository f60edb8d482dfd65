"""The command's flags. Those that set a key's settings are named as in the config file."""

import re
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from decimal import Decimal
from typing import Any

from gateway.cli import times
from gateway.cli.admin_client import add_server_flags
from gateway.config.flags import CommandParser, with_dashes
from gateway.keys.changes import KeyChange, read_name

_DESCRIPTION = """\
Manage the API keys of a server that has a --state-dir. A change holds at once.

  headrace keys add ops --admin
  headrace keys add search --tokens-per-day 5M
"""
_COMMANDS = {
    "add": "add a key, and print its secret",
    "list": "list the keys",
    "set": "change a key's settings",
    "rotate": "give a key a new secret, and print it",
    "revoke": "remove a key, and end its requests and batches",
}
_LIMITS = {
    "max-concurrent-requests": "how many requests it may have open",
    "requests-per-minute": "a rate limit",
    "tokens-per-minute": "a rate limit",
    "tokens-per-day": "a budget, which resets at midnight UTC",
    "tokens-per-month": "a budget, which resets on the first of the month",
}
_SCALES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9}


def parse(arguments: list[str]) -> Namespace:
    parser = CommandParser("headrace keys", description=_DESCRIPTION)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary.capitalize()}.")
        if name != "list":
            command.add_argument("name", metavar="NAME", type=read_name)
        if name in ("add", "set"):
            _add_settings(command)
        if name == "rotate":
            meaning = "how long the old secret goes on working, such as 24h (default: 0)"
            command.add_argument("--grace", type=times.length, default=0, help=meaning)
        command.add_argument("--json", action="store_true", help="print JSON")
        add_server_flags(command)
    if arguments and arguments[0] not in (*_COMMANDS, "-h", "--help"):
        parser.error(f"one of {', '.join(_COMMANDS)} comes first")
    options, unknown = parser.parse_known_args(list(map(with_dashes, arguments)))
    command = commands.choices[options.command]
    if unknown:
        command.error(f"unrecognized arguments: {' '.join(unknown)}")
    if options.command == "set" and not settings_in(options):
        command.error("name a setting to change, such as --tokens-per-day 5M")
    return options


def settings_in(options: Namespace) -> dict[str, Any]:
    """As the API names them."""
    return {
        n: value for n, value in vars(options).items() if n in KeyChange.__struct_encode_fields__
    }


def _add_settings(parser: ArgumentParser) -> None:
    about = "An N is a number such as 5000, 20k or 1.5M, or `none` for no limit."
    add = parser.add_argument_group("Settings", about, argument_default=SUPPRESS).add_argument
    add("--admin", action=BooleanOptionalAction, help="it may manage keys, and see all usage")
    add("--metrics-only", action=BooleanOptionalAction, help="it may only read /metrics")
    add("--class", type=str.lower, choices=["interactive", "bulk"], help="of all its requests")
    add("--weight", type=float, help="its share of a busy server (default: 1)")
    add("--models", type=_models, metavar="LIST", help="the models it may use, or `all`")
    for name, meaning in _LIMITS.items():
        add(f"--{name}", type=_limit, metavar="N", help=meaning)
    meaning = "when it stops working: a date in UTC, a time from now such as 30d, or `never`"
    add(
        "--expires",
        "--expires-at",
        dest="expires_at",
        type=times.future,
        metavar="TIME",
        help=meaning,
    )


def _models(text: str) -> list[str] | None:
    names = [name for word in text.split(",") if (name := word.strip())]
    return None if names == ["all"] else names


def _limit(text: str) -> int | None:
    if (word := text.strip().lower()) == "none":
        return None
    found = re.fullmatch(r"((?:\d{1,3}(?:[,_]\d{3})+|\d+)(?:\.\d+)?) ?([kmbg]?)", word)
    number = Decimal(re.sub("[,_]", "", found[1])) * _SCALES[found[2]] if found else 0
    # In much of the world, 1.000 is a thousand.
    if not found or number < 1 or number % 1 or ("." in word and not found[2]):
        raise ArgumentTypeError(
            f"{text!r} is not a whole number above 0, such as 5000 or 20k, or `none`"
        )
    return int(number)
