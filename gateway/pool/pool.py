"""Runs the worker, and connects it to the dispatcher."""

import asyncio
import contextlib
import logging
import tempfile
from collections.abc import Callable

from gateway.pool.outbox import Outbox
from gateway.pool.process import WorkerProcess
from gateway.pool.reader import Reader
from gateway.queue.dispatcher import Dispatcher
from shared.capabilities import Capabilities
from shared.settings import EngineSettings, WorkerSettings, report_address
from shared.wire import PROTOCOL_VERSION, Answer, Hello, Prepared, Report, StartFailed, Step

log = logging.getLogger("headrace")

# A worker's reason for failing travels apart from the news of its exit, and may come later.
LAST_WORDS_SECONDS = 0.2
# A Unix socket's whole path must fit in about 100 bytes.
MAX_TEMP_DIR_BYTES = 60


class Pool:
    def __init__(
        self,
        engine: EngineSettings,
        dispatcher: Dispatcher,
        on_ready: Callable[[Capabilities], None],
    ) -> None:
        self._engine = engine
        self._dispatcher = dispatcher
        self._on_ready = on_ready
        self._outboxes: dict[int, Outbox] = {}
        self._trouble: asyncio.Queue[str] = asyncio.Queue()

    async def run(self) -> str:
        """Serve until cancelled. If no engine is left, return the reason."""
        async with contextlib.AsyncExitStack() as stack:
            socket_dir = stack.enter_context(_private_folder())
            reader = Reader(report_address(socket_dir), self._on_report, self._on_reader_error)
            stack.callback(reader.close)
            level = logging.getLevelName(log.getEffectiveLevel())
            settings = WorkerSettings(0, self._engine, socket_dir, level)
            self._outboxes[settings.worker] = Outbox(settings.command_address)
            stack.callback(self._outboxes[settings.worker].close)
            process = await WorkerProcess.start(settings)
            stack.push_async_callback(process.stop)
            stack.callback(self._dispatcher.on_worker_lost, settings.worker)
            watcher = asyncio.create_task(self._watch(settings.worker, process))
            stack.callback(watcher.cancel)
            return await self._trouble.get()

    async def _watch(self, worker: int, process: WorkerProcess) -> None:
        how = await process.wait()
        self._dispatcher.on_worker_lost(worker)
        await asyncio.sleep(LAST_WORDS_SECONDS)
        self._trouble.put_nowait(f"the worker process {process.pid} ended with {how}")

    def _on_report(self, report: Report) -> None:
        match report:
            case Step():
                self._dispatcher.on_step(report)
            case Prepared():
                self._dispatcher.on_prepared(report)
            case Answer():
                self._dispatcher.on_answer(report)
            case Hello(protocol=protocol) if protocol != PROTOCOL_VERSION:
                self._trouble.put_nowait(
                    f"the worker speaks protocol {protocol}, and the front {PROTOCOL_VERSION}"
                )
            case Hello():
                self._dispatcher.on_hello(report, self._outboxes[report.worker].send)
                self._on_ready(report.capabilities)
            case StartFailed():
                self._trouble.put_nowait(report.reason)

    def _on_reader_error(self, error: Exception) -> None:
        self._trouble.put_nowait(f"cannot read from the worker: {error}")


def _private_folder() -> tempfile.TemporaryDirectory[str]:
    """Only its owner can enter it, so no other user can reach the sockets in it."""
    parent = None if len(tempfile.gettempdirb()) <= MAX_TEMP_DIR_BYTES else "/tmp"
    return tempfile.TemporaryDirectory(prefix="headrace-", dir=parent)
