"""The front process: HTTP, the queue and the worker pool. It never loads a model."""

import logging
from importlib.metadata import version

VERSION = version("headrace")

log = logging.getLogger("headrace")
