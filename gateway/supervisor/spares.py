"""Starts workers' processes, and keeps some ready that have imported an engine and no model."""

import asyncio
import contextlib
import socket
from collections.abc import Collection
from typing import NamedTuple

from gateway.supervisor.child_log import ENGINE_LOG
from gateway.supervisor.process import ChildProcess
from gateway.supervisor.sources import stamp_code
from shared import control
from shared.frames import Frames

WorkerFrames = Frames[
    control.FromWorker, control.Imports | control.WorkerSettings | control.ToWorker
]


class ProcessKind(NamedTuple):
    """Libraries read the environment as they are imported, so it cannot be changed later."""

    engine: str
    environment: frozenset[tuple[str, str]]
    logs_json: bool


class WorkerProcess(NamedTuple):
    process: ChildProcess
    frames: WorkerFrames


class Spares:
    def __init__(self) -> None:
        # One that has ended stays here until it is needed, so that it is not started for ever.
        self._spares: dict[ProcessKind, asyncio.Task[tuple[WorkerProcess, str]]] = {}
        self._stopping: set[asyncio.Task[None]] = set()

    async def take(self, kind: ProcessKind) -> WorkerProcess:
        """A spare, or else a new process. Raises `OSError`."""
        if task := self._spares.pop(kind, None):
            with contextlib.suppress(OSError):
                spare, code = await task
                is_current = code == await asyncio.to_thread(stamp_code, kind.engine)
                if is_current and not (spare.process.exit.done() or spare.process.is_frozen):
                    return spare
            await _stop(task)
        return await start_process(kind, is_spare=False)

    def keep(self, kinds: Collection[ProcessKind], may_start: bool = True) -> None:
        """One of each of these kinds, and no others."""
        for kind in self._spares.keys() - kinds:
            self._stopping.add(task := asyncio.create_task(_stop(self._spares.pop(kind))))
            task.add_done_callback(self._stopping.remove)
        for kind in set(kinds) - self._spares.keys() if may_start else ():
            self._spares[kind] = asyncio.create_task(_start_spare(kind))

    async def close(self) -> None:
        self.keep(())
        await asyncio.gather(*self._stopping)


async def start_process(kind: ProcessKind, is_spare: bool) -> WorkerProcess:
    log_name = ENGINE_LOG if kind.logs_json else None
    ours, theirs = socket.socketpair()
    with theirs:
        frames: WorkerFrames = await Frames.on(ours, control.FromWorker)
        try:
            process = await ChildProcess.start(
                "engine_worker", [theirs.fileno()], dict(kind.environment), log_name
            )
        except OSError:
            frames.close()
            raise
    frames.send(control.Imports(kind.engine if is_spare else None, kind.logs_json))
    return WorkerProcess(process, frames)


async def _start_spare(kind: ProcessKind) -> tuple[WorkerProcess, str]:
    code = await asyncio.to_thread(stamp_code, kind.engine)
    return await start_process(kind, is_spare=True), code


async def _stop(task: asyncio.Task[tuple[WorkerProcess, str]]) -> None:
    with contextlib.suppress(OSError):
        spare, _ = await task
        await spare.process.stop(gently=False)
        spare.frames.close()
