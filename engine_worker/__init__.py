"""The worker process: prepares prompts, drives one engine and turns its tokens into text."""

import logging

log = logging.getLogger("headrace.worker")
