"""A worker process, and everything that it starts."""

import asyncio
import contextlib
import logging
import os
import signal
import sys
import sysconfig
from pathlib import Path
from typing import Self

import msgspec
import psutil

from gateway.pool.spawn import spawn
from gateway.pool.worker_log import WorkerLog
from shared.settings import WorkerSettings

log = logging.getLogger("headrace")

STOP_GRACE_SECONDS = 3
# A killed process can take a while to give its device back, and its successor needs that.
RELEASE_SECONDS = 30
LAST_LINES_SECONDS = 1

_FROM_OUTSIDE = {0, -signal.SIGKILL, -signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP}


class WorkerProcess:
    def __init__(
        self, pid: int, exit: asyncio.Future[int], lifeline: int, output: WorkerLog | None
    ) -> None:
        self.pid = pid
        self.exit = exit
        self._lifeline = lifeline
        self._output = output
        self._family: set[psutil.Process] = set()

    @classmethod
    async def start(cls, settings: WorkerSettings, environment: dict[str, str]) -> Self:
        settings_file = Path(settings.socket_dir, "settings.json")
        settings_file.write_bytes(msgspec.json.encode(settings))  # noqa: ASYNC240
        # The worker watches this pipe, which closes when the front dies in any way.
        worker_end, lifeline = os.pipe()
        output = WorkerLog() if settings.logs_json else None
        sink, pid = output.write_end if output else sys.stderr.fileno(), 0
        try:
            pid, exit = await spawn(
                # Without -P, a `shared` folder in the working directory would be taken for ours.
                [sys.executable, "-P", "-m", "engine_worker", str(settings_file)],
                stdin=worker_end,
                stdout=sink,
                stderr=sink,
                env=os.environ | environment | {"PATH": _path_with_own_programs()},
                start_new_session=True,  # its own process group, which Ctrl-C does not reach
            )
        except OSError:
            os.close(lifeline)
            raise
        finally:
            os.close(worker_end)
            if output:
                output.follow(pid)
        return cls(pid, exit, lifeline, output)

    @property
    def ending(self) -> str:
        status = self.exit.result()
        return f"ended with exit status {status}" if status >= 0 else f"ended with signal {-status}"

    @property
    def has_crashed(self) -> bool:
        return self.exit.result() not in _FROM_OUTSIDE

    @property
    def is_frozen(self) -> bool:
        return _status(self.pid) == psutil.STATUS_STOPPED

    def memory(self) -> int:
        with contextlib.suppress(psutil.Error):
            return psutil.Process(self.pid).memory_info().rss
        return 0

    async def note_family(self) -> None:
        """A child that left the process group cannot be found once its parent is dead."""
        with contextlib.suppress(psutil.Error):
            if not self.exit.done():
                children = psutil.Process(self.pid).children
                self._family.update(await asyncio.to_thread(children, recursive=True))

    async def stop(self, gently: bool) -> None:
        """With `gently`, the engine may first release its shared memory."""
        await self.note_family()
        if gently and not self.exit.done():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGTERM)
            await asyncio.wait([self.exit], timeout=STOP_GRACE_SECONDS)
        with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS, for zombies
            os.killpg(self.pid, signal.SIGKILL)
        for relative in self._family:
            with contextlib.suppress(psutil.Error):
                relative.kill()
        try:
            async with asyncio.timeout(RELEASE_SECONDS):
                await asyncio.wait([self.exit])
                while any(map(_is_alive, self._family)):  # noqa: ASYNC110
                    await asyncio.sleep(0.02)
        except TimeoutError:
            log.error("The worker process %d, or a child of it, does not die", self.pid)
        os.close(self._lifeline)
        if self._output:
            await asyncio.to_thread(self._output.thread.join, LAST_LINES_SECONDS)


def _path_with_own_programs() -> str:
    """vLLM looks for `ninja` there, and a service manager activates no virtual environment."""
    return os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])


def _is_alive(process: psutil.Process) -> bool:
    return process.is_running() and _status(process.pid) not in (psutil.STATUS_ZOMBIE, None)


def _status(pid: int) -> str | None:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).status()
    return None
