"""`headrace models`."""

import contextlib
import json
import sys
import threading
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

from gateway.cli.admin_client import DEFAULT_URL, AdminClient
from gateway.cli.output import Cell, as_table, write
from gateway.config.flags import CommandParser, split_flags, with_dashes
from shared.errors import StartError

POLL_SECONDS = 1

_DESCRIPTION = """\
Manage the models of a running server.

  headrace models add Qwen/Qwen3-0.6B --served-model-name qwen --idle-timeout 300
"""
_COMMANDS = {
    "add": "add a model, with any of a model's flags of `headrace serve` after it",
    "list": "list the models",
    "remove": "remove a model that was added, after its open requests",
    "load": "load a model now",
    "unload": "free a model's memory until it next has work",
}
_NEWS = {"add": "Added", "remove": "Removed", "load": "Loaded", "unload": "Unloaded"}
_HEADS = ("NAME", "SOURCE", "STATE", "ADAPTERS")

Json = dict[str, Any]


def run_models(arguments: list[str]) -> None:
    options, settings = _parse(arguments)
    client = AdminClient(options.url, options.admin_key, takes_folder=False)
    if options.command == "list":
        result = client.call("GET", "/admin/models", "data")
        text = as_table(_HEADS, list(map(_row, result["data"])))
    else:
        with (
            _showing_progress(client)
            if options.command in ("add", "load")
            else contextlib.nullcontext()
        ):
            result = _change(client, options, settings)
        text = f"{_NEWS[options.command]} {result['name']!r}.\n"
    write(json.dumps(result) + "\n" if options.json else text)


def _parse(arguments: list[str]) -> tuple[Namespace, list[str]]:
    parser = CommandParser("headrace models", description=_DESCRIPTION)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary.capitalize()}.")
        add = command.add_argument
        if name != "list":
            add("name", metavar="MODEL" if name == "add" else "NAME", type=str.strip)
        add("--json", action="store_true", help="print JSON")
        add("--url", help=f"the server (default: {DEFAULT_URL})")
        add("--admin-key", "--api-key", metavar="KEY", help="default: $HEADRACE_ADMIN_KEY")
    if arguments and arguments[0] not in (*_COMMANDS, "-h", "--help"):
        parser.error(f"one of {', '.join(_COMMANDS)} comes first")
    options, rest = parser.parse_known_args(list(map(with_dashes, arguments)))
    command = commands.choices[options.command]
    if rest and (options.command != "add" or not rest[0].startswith("--")):
        command.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest and arguments.index(options.name) > [*map(with_dashes, arguments)].index(rest[0]):
        command.error("MODEL comes before its flags")
    return options, rest


def _change(client: AdminClient, options: Namespace, settings: list[str]) -> Json:
    if options.command == "add":
        return client.call("POST", "/admin/models", "name", json=_entry(options, settings))
    path = f"/admin/models/{quote(options.name, safe='')}"
    if options.command == "remove":
        return client.call("DELETE", path, "name")
    return client.call("POST", f"{path}/{options.command}", "name")


def _entry(options: Namespace, settings: list[str]) -> Json:
    entry: Json = {"model": options.name}
    # The server has a working directory of its own.
    if Path(options.name).exists() and not Path(options.name).is_absolute():
        entry = {"model": str(Path(options.name).absolute()), "served_model_name": options.name}
    for name, values, _ in split_flags(settings):
        entry[name.replace("-", "_")] = values[0] if len(values) == 1 else values or True
    return entry


@contextlib.contextmanager
def _showing_progress(client: AdminClient) -> Iterator[None]:
    is_over, shown = threading.Event(), dict[str, str]()

    def watch() -> None:
        while not is_over.wait(POLL_SECONDS):
            with contextlib.suppress(StartError):  # the call itself reports it
                for model in client.call("GET", "/admin/models", "data")["data"]:
                    if model["progress"] not in ("", shown.get(name := model["name"])):
                        shown[name] = model["progress"]
                        print(f"{name}: {model['progress']}", file=sys.stderr)

    (thread := threading.Thread(target=watch, daemon=True)).start()
    try:
        yield
    finally:
        is_over.set()
    thread.join()


def _row(model: Json) -> list[Cell]:
    state = ": ".join(filter(None, [model["state"], model["progress"] or model.get("failure")]))
    return [model["name"], model["source"], state, ", ".join(model.get("adapters", []))]
