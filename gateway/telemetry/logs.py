"""Where the log goes, and in which form."""

import contextlib
import logging
import os
import stat
import sys
import threading
from collections.abc import Callable, Iterator
from functools import partial
from io import TextIOWrapper
from logging.handlers import TimedRotatingFileHandler
from pathlib import Path
from typing import NoReturn

from msgspec.structs import replace

from gateway import log
from gateway.config.schema import LogConfig
from gateway.telemetry.log_queue import LogQueue
from shared.errors import StartError
from shared.logs import JsonFormatter, TextFormatter

ROTATIONS = {"hourly": "H", "daily": "midnight", "weekly": "W6"}
LAST_LINES_SECONDS = 2


_config = LogConfig()
_queue: LogQueue | None = None
_file: "_LogFile | None" = None
_stdout = 1


def start_logging(
    config: LogConfig, write: Callable[[str], None] | None = None, has_prompts: bool = False
) -> None:
    """`write` takes the place of standard error."""
    global _config, _file, _queue
    _file = _open_file(config, has_prompts) if config.log_file else None
    _queue = LogQueue(_file.write if _file else write or _to_stderr)
    _queue.setFormatter(JsonFormatter() if config.is_json else TextFormatter())
    _config = config
    logging.basicConfig(handlers=[_queue])
    logging.captureWarnings(True)
    log.setLevel(config.log_level.upper())
    logging.getLogger("headrace.requests").setLevel(logging.INFO)  # it has a flag of its own


def gathers_logs(config: LogConfig) -> bool:
    """Otherwise children write to standard error themselves, with their progress bars."""
    mode = os.fstat(2).st_mode
    can_fill_up = stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)
    return bool(config.is_json or config.log_file or can_fill_up)


@contextlib.contextmanager
def child_log_descriptors() -> Iterator[list[int]]:
    """For `start_child_logging` in a front. Only one process can rotate a file or share a pipe."""
    if _queue and gathers_logs(_config):
        read_end, for_log = os.pipe()
        threading.Thread(target=_queue.copy_from, args=[read_end], daemon=True).start()
    else:
        for_log = os.dup(2)
    for_output = os.dup(1)
    try:
        yield [for_log, for_output]
    finally:
        os.close(for_log)
        os.close(for_output)


def start_child_logging(config: LogConfig, for_log: int, for_output: int) -> None:
    global _stdout
    _stdout = for_output
    start_logging(replace(config, log_file=None), partial(_write_line, for_log))


def hide_log_file() -> None:
    """From other users, as it is to hold prompts."""
    if _file:
        _file.hide()


def dropped_lines() -> int:
    return _queue.dropped if _queue else 0


def show(text: str) -> None:
    """Print to standard output, without waiting for whoever reads it."""
    assert _queue
    _queue.put(partial(_write_line, _stdout), text)


def flush_log() -> bool:
    """False if the log is stuck."""
    return not _queue or _queue.drain(LAST_LINES_SECONDS)


def report_fatal_error(trouble: str) -> None:
    """Whoever ran the command sees why it ended, and so does whoever reads the log."""
    line = " ".join(trouble.split())
    if _config.log_file or _config.is_json:
        log.critical("%s", line)
    if _config.log_file or not _config.is_json:
        write = partial(_queue.put, _to_stderr) if _queue else _to_stderr
        write(f"headrace: error: {line}")


def exit_after_log(status: int) -> NoReturn:
    if not flush_log():
        os._exit(status)  # Python's own exit would wait for the file too
    sys.exit(status)


def _write_line(descriptor: int, text: str) -> None:
    """Not through `sys.stderr`, whose lock a blocked write would keep from every other thread."""
    data = f"{text}\n".encode(errors="backslashreplace")
    while data:
        data = data[os.write(descriptor, data) :]


_to_stderr = partial(_write_line, 2)


class _LogFile(TimedRotatingFileHandler):
    def __init__(self, path: Path, config: LogConfig, has_prompts: bool) -> None:
        self._mode = 0o600 if has_prompts else 0o666
        super().__init__(path, ROTATIONS[config.log_rotation], backupCount=config.log_keep)

    def write(self, text: str) -> None:
        if self.shouldRollover(logging.makeLogRecord({})):
            self.doRollover()
        assert self.stream
        _write_line(self.stream.fileno(), text)

    def hide(self) -> None:
        self._mode = 0o600
        with contextlib.suppress(OSError):  # its owner has chosen who may read it
            if (path := Path(self.baseFilename)).is_file():
                path.chmod(0o600)

    def _open(self) -> TextIOWrapper:
        return open(self.baseFilename, "a", opener=partial(os.open, mode=self._mode))


def _open_file(config: LogConfig, has_prompts: bool) -> _LogFile:
    assert config.log_file
    try:
        config.log_file.parent.mkdir(parents=True, exist_ok=True)
        file = _LogFile(config.log_file, config, has_prompts)
    except OSError as error:
        raise StartError(f"cannot write --log-file {config.log_file}: {error.strerror}") from error
    if has_prompts:
        file.hide()
    return file
