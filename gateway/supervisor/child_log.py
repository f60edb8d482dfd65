"""Takes what a child prints into this process's log, so that one writer formats and rotates it."""

import logging
import os
import re
import threading

import msgspec

MAX_LINE_BYTES = 2**20  # a longer line is logged in pieces
_COLOURS = re.compile(r"\x1b\[[\d;]*m")
_RAY_SOURCE = re.compile(r"\(.*?pid=\d+[^)]*\) ")  # Ray puts it before each line of a task

ENGINE_LOG = "headrace.engine"


class _Entry(msgspec.Struct):
    level: str
    logger: str
    message: str
    request_id: str = ""
    exception: str | None = None


class ChildLog:
    def __init__(self, name: str = ENGINE_LOG) -> None:
        self.last_line = ""
        self._log = logging.getLogger(name)
        self._read_end, self.write_end = os.pipe()
        self.thread = threading.Thread(target=self._read, name="child log", daemon=True)
        self._pid = 0

    def follow(self, pid: int) -> None:
        """Until the child and all its children have closed their ends."""
        os.close(self.write_end)
        self._pid = pid
        self.thread.start()

    def _read(self) -> None:
        with os.fdopen(self._read_end, "rb") as pipe:
            while line := pipe.readline(MAX_LINE_BYTES):
                # Of a progress bar, only its last state.
                if text := line.decode(errors="replace").rstrip().rpartition("\r")[2]:
                    # Whatever --log-level is: a library's plain line may be its dying words.
                    self._log.handle(self._record(text))
                    self.last_line = text

    def _record(self, line: str) -> logging.LogRecord:
        line = _COLOURS.sub("", line)
        source = found[0] if (found := _RAY_SOURCE.match(line)) else ""
        try:
            entry = msgspec.json.decode(line.removeprefix(source), type=_Entry)
            entry.message = source + entry.message
        except msgspec.DecodeError:
            entry = _Entry("INFO", self._log.name, line)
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
