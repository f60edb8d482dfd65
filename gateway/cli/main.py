"""The entry point."""

import logging
import sys

import uvloop

from gateway.cli.arguments import parse_arguments
from gateway.cli.flags import DEFAULT_MODEL
from gateway.server import run_server
from shared.errors import StartError
from shared.settings import LOG_FORMAT, LOG_TIME_FORMAT

log = logging.getLogger("headrace")


def main() -> int:
    try:
        settings = parse_arguments(sys.argv[1:])
        logging.basicConfig(format=LOG_FORMAT, datefmt=LOG_TIME_FORMAT)
        log.setLevel(settings.log_level.upper())
        logging.getLogger("headrace.requests").setLevel(logging.INFO)  # it has a flag of its own
        models = [model.pool.engine.model for model in settings.models]
        if models == [DEFAULT_MODEL] and DEFAULT_MODEL not in sys.argv:
            log.info("Serving a small model. For another: headrace serve HUB_NAME_OR_FOLDER")
        trouble = uvloop.run(run_server(settings))
    except StartError as error:
        trouble = str(error)
    if trouble:
        print(f"headrace: error: {' '.join(trouble.split())}", file=sys.stderr)
    return 1 if trouble else 0
