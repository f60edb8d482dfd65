"""How the front and the workers write a line of their log."""

import json
import logging
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any

# Set by the task that serves a request. Other code names its request with `about`.
current_request: ContextVar[str] = ContextVar("current_request", default="")


def about(request_id: str, **fields: object) -> dict[str, Any]:
    """For `extra`. The fields are for JSON alone, so the message must have them too."""
    return {"request_id": request_id, "fields": fields}


class TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:  # noqa: N802
        time = self.formatTime(record, "%Y-%m-%d %H:%M:%S")
        request = f" [{request_id}]" if (request_id := _request_id(record)) else ""
        return f"{time} {record.levelname}{request} {record.message}"


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "pid": record.process,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if request_id := _request_id(record):
            entry["request_id"] = request_id
        if trace := self.formatException(record.exc_info) if record.exc_info else record.exc_text:
            entry["exception"] = trace
        return json.dumps(entry)


def _request_id(record: logging.LogRecord) -> str:
    return getattr(record, "request_id", None) or current_request.get()
