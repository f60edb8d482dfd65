"""A front or a worker as a process, and everything that it starts."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import sysconfig
import threading
from typing import Any, Self

import psutil

from gateway import log
from gateway.supervisor.child_log import ChildLog

STOP_GRACE_SECONDS = 3
# A killed process can take a while to give its device back, and its successor needs that.
RELEASE_SECONDS = 30
LAST_LINES_SECONDS = 1

_FROM_OUTSIDE = {0, -signal.SIGKILL, -signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP}
LOOK_SECONDS = 1


class ChildProcess:
    def __init__(
        self, pid: int, exit: asyncio.Future[int], parent_pipe: int, output: ChildLog | None
    ) -> None:
        self.pid = pid
        self.exit = exit
        self.output = output
        self._parent_pipe = parent_pipe
        self._family: set[psutil.Process] = set()

    @classmethod
    async def start(
        cls, module: str, descriptors: list[int], environment: dict[str, str], log_name: str | None
    ) -> Self:
        """The module's arguments are the descriptors. With a `log_name`, its output is logged."""
        # The child may watch this pipe, which closes when the supervisor dies in any way.
        child_end, parent_pipe = os.pipe()
        output = ChildLog(log_name) if log_name else None
        sink, pid = output.write_end if output else sys.stderr.fileno(), 0
        try:
            pid, exit = await spawn(
                # Without -P, a `shared` folder in the working directory would be taken for ours.
                [sys.executable, "-P", "-m", module, *map(str, descriptors)],
                stdin=child_end,
                stdout=sink,
                stderr=sink,
                pass_fds=descriptors,
                env=environment | {"PATH": _path_with_own_programs()},
                start_new_session=True,  # its own process group, which Ctrl-C does not reach
            )
        except OSError:
            os.close(parent_pipe)
            raise
        finally:
            os.close(child_end)
            if output:
                output.follow(pid)
        return cls(pid, exit, parent_pipe, output)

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
        """With that of its children, where the model may be."""
        total = 0
        with contextlib.suppress(psutil.Error):
            for member in (process := psutil.Process(self.pid), *process.children(recursive=True)):
                with contextlib.suppress(psutil.Error):
                    total += member.memory_info().rss
        return total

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
            log.error("The process %d, or a child of it, does not die", self.pid)
        os.close(self._parent_pipe)
        if self.output:
            await asyncio.to_thread(self.output.thread.join, LAST_LINES_SECONDS)


def _path_with_own_programs() -> str:
    """vLLM looks for `ninja` there, and a service manager activates no virtual environment."""
    return os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])


def _is_alive(process: psutil.Process) -> bool:
    return process.is_running() and _status(process.pid) not in (psutil.STATUS_ZOMBIE, None)


def _status(pid: int) -> str | None:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).status()
    return None


async def spawn(command: list[str], **options: Any) -> tuple[int, asyncio.Future[int]]:
    """Starts a process with `Popen`'s options, and gives its id and its exit status to come."""
    # The event loop's own way blocks until the child calls exec, which a stopped child never does.
    loop = asyncio.get_running_loop()
    started: asyncio.Future[int] = loop.create_future()
    ended: asyncio.Future[int] = loop.create_future()

    def run() -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            try:
                process = subprocess.Popen(command, **options)
            except OSError as error:
                loop.call_soon_threadsafe(started.set_exception, error)
            else:
                loop.call_soon_threadsafe(started.set_result, process.pid)
                loop.call_soon_threadsafe(ended.set_result, process.wait())

    threading.Thread(target=run, name="child process", daemon=True).start()
    while not (await asyncio.wait([started], timeout=LOOK_SECONDS))[0]:
        _kill_stopped_copies()
    return started.result(), ended


def _kill_stopped_copies() -> None:
    """Before exec, a child still has its parent's command line."""
    parent = psutil.Process()
    for child in parent.children():
        with contextlib.suppress(psutil.Error):
            if child.status() == psutil.STATUS_STOPPED and child.cmdline() == parent.cmdline():
                child.kill()


def child_environment(secret_variables: frozenset[str]) -> dict[str, str]:
    """A model's code runs in a worker, and has no use for the API keys."""
    return {name: value for name, value in os.environ.items() if name not in secret_variables}
