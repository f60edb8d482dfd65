"""The supervisor and its fronts: processes, HTTP and the queue. It never loads a model."""

import logging
from importlib.metadata import version

VERSION = version("headrace")

log = logging.getLogger("headrace")
