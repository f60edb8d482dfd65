"""Starts a process, and waits for its end, on a thread.

The event loop's own way blocks until the child has called exec, which a stopped child never does.
"""

import asyncio
import contextlib
import subprocess
import threading
from typing import Any

import psutil

LOOK_SECONDS = 1


async def spawn(command: list[str], **options: Any) -> tuple[int, asyncio.Future[int]]:
    """The process's id, and its exit status to come. The options are those of `Popen`."""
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

    threading.Thread(target=run, name="worker process", daemon=True).start()
    while not (await asyncio.wait([started], timeout=LOOK_SECONDS))[0]:
        _kill_stopped_copies()
    return started.result(), ended


def _kill_stopped_copies() -> None:
    """Before exec, a child still has its parent's command line."""
    front = psutil.Process()
    for child in front.children():
        with contextlib.suppress(psutil.Error):
            if child.status() == psutil.STATUS_STOPPED and child.cmdline() == front.cmdline():
                child.kill()
