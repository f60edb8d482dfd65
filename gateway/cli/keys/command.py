"""Runs the command, and says what it did. Only a new secret, or a table, goes to the output."""

import json
import sys
import time

from gateway.cli import times
from gateway.cli.admin_client import AdminClient
from gateway.cli.keys.options import parse, settings_in
from gateway.cli.keys.targets import FolderKeys, Json, ServerKeys
from gateway.cli.output import Cell, as_table, write

_HEADS = ("NAME", "SOURCE", "TOKENS TODAY", "TOKENS THIS MONTH", "SETTINGS")
_DEFAULTS = {"admin": False, "metrics_only": False, "class": "interactive", "weight": 1}
_SETTINGS = (
    *_DEFAULTS,
    *("models", "max_concurrent_requests", "requests_per_minute", "tokens_per_minute"),
)


def run_keys(arguments: list[str]) -> None:
    options = parse(arguments)
    target = (
        FolderKeys(options.state_dir)
        if options.state_dir
        else ServerKeys(AdminClient(options.url, options.admin_key))
    )
    match options.command:
        case "list":
            result = target.all()
            news, text = ("", _table(result["data"])) if result["data"] else ("No keys.", "")
        case "add":
            result = target.add({"name": options.name, **settings_in(options)})
            news = f"Added the key {result['name']!r}. Its secret is shown only this once:"
            text = result["key"] + "\n"
        case "set":
            result = target.change(options.name, settings_in(options))
            news, text = "", _table([result])
        case "rotate":
            result = target.rotate(options.name, {"grace_seconds": options.grace})
            until = result["old_key_expires_at"]
            old = f"works until {times.shown(until)} UTC" if until else "no longer works"
            news = f"The old secret {old}. The new one is shown only this once:"
            text = result["key"] + "\n"
        case _:
            result = target.revoke(options.name)
            news, text = f"Revoked the key {result['name']!r}.", ""
    if news and not options.json:
        print(news, file=sys.stderr)
    write(json.dumps(result) + "\n" if options.json else text)


def _table(keys: list[Json]) -> str:
    return as_table(_HEADS, list(map(_row, keys)))


def _row(key: Json) -> list[Cell]:
    day = _spent(key["tokens_today"], key["tokens_per_day"])
    month = _spent(key["tokens_this_month"], key["tokens_per_month"])
    notes = [_setting(name, key[name]) for name in _SETTINGS if key[name] != _DEFAULTS.get(name)]
    if moment := key["expires_at"]:
        notes.append(f"{'expires' if moment > time.time() else 'expired'} {times.shown(moment)}")
    if moment := key["old_key_expires_at"]:
        notes.append(f"old secret works until {times.shown(moment)}")
    return [key["name"], key["source"], day, month, "; ".join(notes)]


def _spent(tokens: int, budget: int | None) -> str:
    return f"{tokens:,} of {budget:,}" if budget else f"{tokens:,}"


def _setting(name: str, value: object) -> str:
    shown = ",".join(value) if isinstance(value, list) else value
    return name.replace("_", "-") + ("" if value is True else f" {shown}")
