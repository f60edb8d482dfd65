"""The entry point."""

import sys
from typing import NoReturn

from gateway import VERSION
from gateway.cli.init import become_init_if_first
from gateway.config.flags import CommandParser
from gateway.config.values import from_home
from gateway.telemetry.logs import exit_after_log, report_fatal_error
from gateway.workers.keys import write_keys
from shared.errors import RequestError, StartError

_COMMANDS = {
    "serve": "serve a model over OpenAI's HTTP API",
    "launch": "run Claude Code or Codex on a server's model",
    "reload": "have a running server take its config file and code again",
    "models": "add, list, remove, load and unload a running server's models",
    "keys": "add, list, change, rotate and revoke API keys",
    "usage": "report the tokens that each key has used",
    "batch": "run a file of requests",
    "bench": "put load on a server, and report its speed",
    "doctor": "check a model's answers and their recovery on this machine",
    "worker": "run a model for a front on another machine",
    "link-keys": "make the keys for the link between a front and its workers",
}


def main() -> NoReturn:
    become_init_if_first()
    exit_after_log(_run())


def _run() -> int:
    """Each command imports only what it needs, so that a supervisor stays small."""
    try:
        match sys.argv[1:]:
            case ["batch", *arguments]:
                from gateway.cli.batch.command import run_batch

                return run_batch(arguments)
            case ["bench", *arguments]:
                from bench.command import run_bench

                return run_bench("headrace bench", arguments)
            case ["doctor", *arguments]:
                from gateway.cli.doctor.command import run_doctor

                return run_doctor(arguments)
            case ["link-keys", *arguments]:
                _make_link_keys(arguments)
                return 0
            case ["worker", *arguments]:
                from gateway.cli.worker import run_worker

                trouble = run_worker(arguments)
            case ["reload", *arguments]:
                from gateway.cli.reload import run_reload

                run_reload(arguments)
                return 0
            case ["launch", *arguments]:
                from gateway.cli.launch.command import run_launch

                run_launch(arguments)
                return 0
            case ["models", *arguments]:
                from gateway.cli.models import run_models

                run_models(arguments)
                return 0
            case ["keys", *arguments]:
                from gateway.cli.keys.command import run_keys

                run_keys(arguments)
                return 0
            case ["usage", *arguments]:
                from gateway.cli.usage import run_usage

                run_usage(arguments)
                return 0
            case ["serve", *arguments]:
                from gateway.cli.serve import run_serve

                trouble = run_serve(arguments)
            case arguments:
                _show_commands(arguments)
    except (StartError, RequestError) as error:
        trouble = str(error)
    if trouble:
        report_fatal_error(trouble)
    return 1 if trouble else 0


def _show_commands(arguments: list[str]) -> NoReturn:
    parser = CommandParser("headrace", description="A queue-backed LLM serving gateway.")
    parser.add_argument("--version", action="version", version=f"headrace {VERSION}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    parser.parse_known_args(arguments)
    parser.error("the command comes first, before any flags")


def _make_link_keys(arguments: list[str]) -> None:
    parser = CommandParser(
        "headrace link-keys",
        description="Make the keys for the link between a front and its workers.",
    )
    parser.add_argument(
        "folder", type=from_home, metavar="DIR", help="for front.key and worker.key"
    )
    front, worker = write_keys(parser.parse_args(arguments).folder)
    print(f"For `headrace serve`:  --link-key {front}\nFor `headrace worker`: --link-key {worker}")
