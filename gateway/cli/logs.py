"""The front's log."""

import logging

from shared.settings import LOG_FORMAT, LOG_TIME_FORMAT


def start_logging(level: str) -> None:
    logging.basicConfig(format=LOG_FORMAT, datefmt=LOG_TIME_FORMAT)
    logging.getLogger("headrace").setLevel(level.upper())
    logging.getLogger("headrace.requests").setLevel(logging.INFO)  # it has a flag of its own
