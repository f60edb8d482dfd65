"""A worker process, and everything that it starts."""

import asyncio
import contextlib
import os
import signal
import sys
from pathlib import Path
from typing import Self

import msgspec

from shared.settings import WorkerSettings

STOP_GRACE_SECONDS = 3


class WorkerProcess:
    def __init__(self, process: asyncio.subprocess.Process, lifeline: int) -> None:
        self._process = process
        self._lifeline = lifeline

    @classmethod
    async def start(cls, settings: WorkerSettings) -> Self:
        settings_file = Path(settings.socket_dir, f"worker-{settings.worker}.json")
        settings_file.write_bytes(msgspec.json.encode(settings))  # noqa: ASYNC240
        # The worker watches this pipe, which closes when the front dies in any way.
        worker_end, lifeline = os.pipe()
        process = await asyncio.create_subprocess_exec(
            sys.executable,
            "-P",  # or a `shared` folder in the working directory would be taken for ours
            "-m",
            "engine_worker",
            settings_file,
            stdin=worker_end,
            stdout=sys.stderr.fileno(),
            start_new_session=True,  # its own process group, which Ctrl-C does not reach
        )
        os.close(worker_end)
        return cls(process, lifeline)

    @property
    def pid(self) -> int:
        return self._process.pid

    async def wait(self) -> str:
        """Wait for the worker to end, and say how it did."""
        status = await self._process.wait()
        return f"exit status {status}" if status >= 0 else f"signal {-status}"

    async def stop(self) -> None:
        """Let the engine release shared memory, then kill whatever is left of its group."""
        with contextlib.suppress(ProcessLookupError, TimeoutError):
            self._process.terminate()
            await asyncio.wait_for(self._process.wait(), STOP_GRACE_SECONDS)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        await self._process.wait()
        os.close(self._lifeline)
