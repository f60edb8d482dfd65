"""The entry point."""

import logging
import sys

import uvloop

from gateway.cli.arguments import parse_arguments
from gateway.cli.flags import DEFAULT_MODEL
from gateway.cli.logs import start_logging
from gateway.server import run_server
from shared.errors import StartError

log = logging.getLogger("headrace")


def main() -> int:
    if sys.argv[1:2] == ["batch"]:
        from gateway.cli.batch.command import run_batch  # a server starts quicker without it

        return run_batch(sys.argv[2:])
    try:
        settings = parse_arguments(sys.argv[1:])
        start_logging(settings.log_level)
        models = [model.pool.engine.model for model in settings.models]
        if models == [DEFAULT_MODEL] and DEFAULT_MODEL not in sys.argv:
            log.info("Serving a small model. For another: headrace serve HUB_NAME_OR_FOLDER")
        trouble = uvloop.run(run_server(settings))
    except StartError as error:
        trouble = str(error)
    if trouble:
        print(f"headrace: error: {' '.join(trouble.split())}", file=sys.stderr)
    return 1 if trouble else 0
