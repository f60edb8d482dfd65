"""The entry point."""

import logging
import sys
from typing import NoReturn

import uvloop

from gateway.cli.arguments import parse_arguments
from gateway.cli.flags import DEFAULT_MODEL
from gateway.cli.init import become_init_if_first
from gateway.cli.link_keys import make_link_keys
from gateway.cli.worker import parse_worker_arguments, run_worker
from gateway.logs import exit_after_log, start_logging, tell_last_words
from gateway.server import run_server
from shared.errors import StartError

log = logging.getLogger("headrace")


def main() -> NoReturn:
    become_init_if_first()
    exit_after_log(_run())


def _run() -> int:
    try:
        match sys.argv[1:]:
            case ["batch", *arguments]:
                from gateway.cli.batch.command import run_batch  # a server starts quicker without

                return run_batch(arguments)
            case ["doctor", *arguments]:
                from gateway.cli.doctor.command import run_doctor

                return run_doctor(arguments)
            case ["link-keys", *arguments]:
                make_link_keys(arguments)
                return 0
            case ["worker", *arguments]:
                trouble = _work(arguments)
            case arguments:
                trouble = _serve(arguments)
    except StartError as error:
        trouble = str(error)
    if trouble:
        tell_last_words(trouble)
    return 1 if trouble else 0


def _serve(arguments: list[str]) -> str | None:
    settings = parse_arguments(arguments)
    start_logging(settings.log)
    models = [model.pool.engine.model for model in settings.models]
    if models == [DEFAULT_MODEL] and DEFAULT_MODEL not in arguments:
        log.info("Serving a small model. For another: headrace serve HUB_NAME_OR_FOLDER")
    return uvloop.run(run_server(settings))


def _work(arguments: list[str]) -> str | None:
    settings = parse_worker_arguments(arguments)
    start_logging(settings.log)
    return uvloop.run(run_worker(settings))
