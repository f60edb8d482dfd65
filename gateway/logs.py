"""Where the log goes, and in which form."""

import logging
import sys
from logging.handlers import TimedRotatingFileHandler

from gateway.settings import LogSettings
from shared.errors import StartError
from shared.logs import JsonFormatter, TextFormatter

ROTATIONS = {"hourly": "H", "daily": "midnight", "weekly": "W6"}

log = logging.getLogger("headrace")


def start_logging(settings: LogSettings) -> None:
    handler = _open_file(settings) if settings.file else logging.StreamHandler()
    handler.setFormatter(JsonFormatter() if settings.is_json else TextFormatter())
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    log.setLevel(settings.level.upper())
    logging.getLogger("headrace.requests").setLevel(logging.INFO)  # it has a flag of its own


def tell_last_words(trouble: str) -> None:
    """Whoever ran the command sees why it ended, and so does whoever reads the log."""
    line, handlers = " ".join(trouble.split()), logging.root.handlers
    has_file = any(isinstance(handler, logging.FileHandler) for handler in handlers)
    is_json = any(isinstance(handler.formatter, JsonFormatter) for handler in handlers)
    if has_file or is_json:
        log.critical("%s", line)
    if has_file or not is_json:
        print(f"headrace: error: {line}", file=sys.stderr)


def _open_file(settings: LogSettings) -> logging.Handler:
    assert settings.file
    try:
        settings.file.parent.mkdir(parents=True, exist_ok=True)
        return TimedRotatingFileHandler(
            settings.file,
            ROTATIONS[settings.rotation],
            backupCount=settings.kept_files,
            encoding="utf-8",
            errors="backslashreplace",
        )
    except OSError as error:
        raise StartError(f"cannot write --log-file {settings.file}: {error.strerror}") from error
