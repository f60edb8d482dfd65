"""Runs the process that is the server's rank in a trainer's group."""

import asyncio
import socket
from pathlib import Path

from gateway import log
from gateway.supervisor.child_log import ENGINE_LOG
from gateway.supervisor.process import ChildProcess


class Receiver:
    def __init__(self, folder: Path, gathers_logs: bool) -> None:
        """It writes its copies to `folder`, and fronts reach it there."""
        self.address = folder / "receiver"
        self._log_name = ENGINE_LOG if gathers_logs else None
        self._life: asyncio.Task[None] | None = None
        self._stopping = asyncio.Event()
        self._lock = asyncio.Lock()

    async def restart(self, environment: dict[str, str]) -> None:
        """Only a new process is sure to be rid of an earlier group. Raises `OSError`."""
        async with self._lock:
            await self.stop()
            self.address.parent.mkdir(0o700, exist_ok=True)
            self.address.unlink(missing_ok=True)
            with socket.socket(socket.AF_UNIX) as listener:
                listener.bind(str(self.address))
                listener.listen()
                process = await ChildProcess.start(
                    "engine_worker.receiver", [listener.fileno()], environment, self._log_name
                )
            self._stopping.clear()
            self._life = asyncio.create_task(self._live(process))

    async def stop(self) -> None:
        self._stopping.set()
        if self._life:
            await asyncio.shield(self._life)

    async def _live(self, process: ChildProcess) -> None:
        process.exit.add_done_callback(lambda _: self._stopping.set())
        await self._stopping.wait()
        if process.exit.done():
            log.warning("The weight receiver %d %s", process.pid, process.ending)
        await process.stop(gently=False)
