"""Keeps the writing of the log off the threads that serve, as a pipe or a disk can block."""

import contextlib
import logging
import threading
import time
from collections import deque
from collections.abc import Callable

MAX_WAITING_CHARS = 8 * 2**20
# Lines wait this long for company, or each would take the GIL from the event loop.
GATHER_SECONDS = 0.01
COPIED_BYTES = 2**16


class LogQueue(logging.Handler):
    """While the writer is stuck and the queue is full, new lines are dropped and counted."""

    def __init__(self, write: Callable[[str], object]) -> None:
        super().__init__()
        self.dropped = 0
        self._write = write
        self._waiting: deque[tuple[Callable[[str], object], str]] = deque()
        self._unwritten_chars = 0
        self._changed = threading.Condition()
        threading.Thread(target=self._keep_writing, name="log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self.put(self._write, self.format(record))
        except Exception:
            self.handleError(record)

    def put(self, write: Callable[[str], object], text: str) -> None:
        """Have `write` called with the text, in its turn."""
        with self._changed:
            if self._unwritten_chars >= MAX_WAITING_CHARS:
                self.dropped += 1 + text.count("\n")
                return
            self._waiting.append((write, text))
            self._unwritten_chars += len(text) + 1
            self._changed.notify_all()

    def copy_from(self, descriptor: int) -> None:
        """Take another process's finished lines, until it closes its end of the pipe."""
        with open(descriptor, "rb") as pipe:
            while lines := pipe.read1(COPIED_BYTES):
                lines += b"" if lines.endswith(b"\n") else pipe.readline()
                self.put(self._write, lines.decode(errors="replace").removesuffix("\n"))

    def drain(self, seconds: float) -> bool:
        """False if lines are still unwritten after that time."""
        with self._changed:
            return self._changed.wait_for(lambda: not self._unwritten_chars, seconds)

    def _keep_writing(self) -> None:
        reported = 0
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting)
            time.sleep(GATHER_SECONDS)
            while self._waiting:
                self._write_some()
            if count := self.dropped - reported:
                reported += count
                with contextlib.suppress(OSError):
                    self._write(self.format(_about_dropped(count)))

    def _write_some(self) -> None:
        write, first = self._waiting.popleft()
        texts = [first]
        while self._waiting and self._waiting[0][0] == write and len(texts) < 256:
            texts.append(self._waiting.popleft()[1])
        text, lost = "\n".join(texts), 0
        try:
            write(text)
        except OSError:  # a full disk, or a pipe whose reader has gone
            lost = len(texts)
        with self._changed:
            self.dropped += lost
            self._unwritten_chars -= len(text) + 1
            self._changed.notify_all()


def _about_dropped(count: int) -> logging.LogRecord:
    message = "%d lines of the log were dropped, as they could not be written"
    return logging.LogRecord("headrace", logging.WARNING, "", 0, message, (count,), None)
