"""Takes what a worker prints into this process's log, so that one writer formats and rotates it."""

import logging
import os
import re
import threading

import msgspec

MAX_LINE_BYTES = 2**20  # a longer line is logged in pieces
_COLOURS = re.compile(r"\x1b\[[\d;]*m")
_RAY_SOURCE = re.compile(r"\(.*?pid=\d+[^)]*\) ")  # Ray puts it before each line of a task

log = logging.getLogger("headrace.engine")


class _Entry(msgspec.Struct):
    level: str
    logger: str
    message: str
    request_id: str = ""
    exception: str | None = None


class WorkerLog:
    def __init__(self) -> None:
        self._read_end, self.write_end = os.pipe()
        self.thread = threading.Thread(target=self._read, name="worker log", daemon=True)
        self._pid = 0

    def follow(self, pid: int) -> None:
        """Until the worker and all its children have closed their ends."""
        os.close(self.write_end)
        self._pid = pid
        self.thread.start()

    def _read(self) -> None:
        with os.fdopen(self._read_end, "rb") as pipe:
            while line := pipe.readline(MAX_LINE_BYTES):
                # Of a progress bar, only its last state.
                if text := line.decode(errors="replace").rstrip().rpartition("\r")[2]:
                    # Whatever --log-level is: a library's plain line may be its dying words.
                    log.handle(self._record(text))

    def _record(self, line: str) -> logging.LogRecord:
        line = _COLOURS.sub("", line)
        source = found[0] if (found := _RAY_SOURCE.match(line)) else ""
        try:
            entry = msgspec.json.decode(line.removeprefix(source), type=_Entry)
            entry.message = source + entry.message
        except msgspec.DecodeError:
            entry = _Entry("INFO", log.name, line)
        return logging.makeLogRecord(
            {
                "name": entry.logger,
                "levelname": entry.level,
                "levelno": logging.getLevelNamesMapping().get(entry.level, logging.INFO),
                "process": self._pid,
                "msg": entry.message,
                "request_id": entry.request_id,
                "exc_text": entry.exception,
            }
        )
