"""One worker, from the start of its process until the last of its children is gone."""

import asyncio
import contextlib
from pathlib import Path
from typing import Any

import psutil
from msgspec.structs import replace

from gateway import log
from gateway.scheduler.crashes import Death
from gateway.scheduler.replica import Replica
from gateway.supervisor.process import WorkerProcess
from gateway.supervisor.weights import hash_weights, stamp_weights
from gateway.workers.outbox import Outbox
from gateway.workers.protocols import WorkerListener
from gateway.workers.reader import ReportReader
from shared import wire
from shared.channels import Sender
from shared.settings import WorkerSettings
from shared.weight_sync import Sync, SyncCommand, Synced

# A worker's reason for failing travels apart from the news of its exit, and may come later.
LAST_MESSAGE_SECONDS = 0.2
# Past this share of --stall-timeout, a worker gets no new jobs and does not count as healthy.
UNRESPONSIVE_SHARE = 1 / 3
CONNECTING_SECONDS = 2


class Worker:
    def __init__(
        self,
        settings: WorkerSettings,
        environment: dict[str, str],
        reader: ReportReader,
        reports_to: WorkerListener,
        is_spread: bool,
    ) -> None:
        self.id = settings.worker
        self.replica: Replica | None = None  # while it serves
        self.weights_epoch = ""
        self.gpu_uuids: list[str] = []
        self.has_finished_a_job = self.has_died = False
        self.served_seconds = 0.0
        self._settings = settings
        self._reports_to = reports_to
        self._is_spread = is_spread
        self._stamp = self._weights_mark = stamp_weights(settings.engine)
        self._on_accelerator = self._has_had_commands = False
        self._process: WorkerProcess | None = None
        self._outbox: Outbox | None = None  # until it is too late to begin serving
        self._silent_seconds = self._stuck_seconds = 0.0
        self._start_failure: str | None = None
        self._synced: asyncio.Future[Synced] | None = None
        loop = asyncio.get_running_loop()
        self._stopping: asyncio.Future[None] = loop.create_future()
        self.ready: asyncio.Future[Any] = loop.create_future()
        # Its result says how the worker ended.
        self.life = asyncio.create_task(self._live(environment, reader))

    @property
    def is_trained(self) -> bool:
        return self.replica is not None and self.replica.weights_epoch != self.weights_epoch

    @property
    def has_other_weights_than_disk(self) -> bool:
        return self.is_trained or self._stamp != stamp_weights(self._settings.engine)

    @property
    def leaves_room(self) -> bool:
        """Whether a second copy of the model can be loaded while this one serves."""
        memory = self._process.memory() if self._process else 0
        return not self._on_accelerator and memory < psutil.virtual_memory().available

    def stop(self) -> None:
        if not self._stopping.done():
            self._stopping.set_result(None)

    async def retire(self, finish_jobs: bool) -> None:
        """Without `finish_jobs`, its jobs are resumed elsewhere."""
        while finish_jobs and self.replica and self._reports_to.has_jobs_on(self.id):
            self.replica.update(retire=True)
            await asyncio.sleep(self._settings.heartbeat_seconds)
        self.stop()
        await asyncio.wait([self.life])

    async def sync(self, command: SyncCommand, seconds: float) -> Synced | None:
        """None if it is gone. One that is stuck in a collective can only be replaced."""
        if self._outbox is None:
            return None
        self._synced = answer = asyncio.Future[Synced]()
        self._outbox.send(Sync(command))
        ends: list[asyncio.Future[Any]] = [answer, self.life]
        await asyncio.wait(ends, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        if answer.done():
            return answer.result()
        await self.retire(finish_jobs=False)
        return None

    def on_report(self, report: wire.Report) -> None:
        self._silent_seconds = 0
        match report:
            case wire.Step():
                if not self.has_finished_a_job:
                    self.has_finished_a_job = any(output.finish for output in report.outputs)
                self._reports_to.on_step(report)
            case wire.PrepareResults():
                self._has_had_commands = True
                self._reports_to.on_prepared(report)
            case wire.Heartbeat():
                self._stuck_seconds = report.stuck_seconds
            case Synced() if self._synced:
                self._synced.set_result(report)
            case wire.Hello():
                self._on_hello(report)
            case wire.StartFailed():
                self._start_failure = report.reason
                self.stop()

    def _on_hello(self, hello: wire.Hello) -> None:
        engine, known = hello.capabilities, self._reports_to.capabilities or hello.capabilities
        if hello.protocol != wire.PROTOCOL_VERSION:
            versions = f"protocol {hello.protocol}, and the front {wire.PROTOCOL_VERSION}"
            self._start_failure = f"the worker speaks {versions}"
        elif (engine.vocab_size, engine.eos_token_ids) != (known.vocab_size, known.eos_token_ids):
            self._start_failure = "the model now has another vocabulary, and needs a new server"
        if self._start_failure:
            self.stop()
        elif self._outbox:
            self._on_accelerator = engine.on_accelerator
            self.gpu_uuids = engine.trainable.devices if engine.trainable else []
            self.weights_epoch = f"{engine.revision} {self._weights_mark}"
            self.replica = Replica(engine.max_num_seqs, self.weights_epoch, self._outbox.send)
            self._reports_to.on_hello(self.id, self.replica, engine)
            self.ready.set_result(None)

    async def _live(self, environment: dict[str, str], reader: ReportReader) -> str:
        if self._is_spread:
            engine, is_stopping = self._settings.engine, self._stopping.done
            self._weights_mark = await asyncio.to_thread(hash_weights, engine, is_stopping)
        with contextlib.ExitStack() as stack:
            try:
                folder = stack.enter_context(reader.socket_folder())
                self._settings = replace(self._settings, socket_dir=folder)
                self._process = await WorkerProcess.start(self._settings, environment)
            except OSError as error:
                return f"cannot start a worker process: {error}"
            return await self._serve(self._process)

    async def _serve(self, process: WorkerProcess) -> str:
        sender: Sender[list[wire.Command]] = Sender(self._settings.command_address)
        self._outbox = outbox = Outbox(sender.send)
        death, ending = None, "was stopped"
        try:
            await self._watch(process, until=self.ready)
            await process.note_family()
            death, ending = await self._watch(process) or (death, ending)
        finally:
            if death and self.replica:
                resumed = len(self.replica.running)
                log.warning("Worker process %d %s, with %d jobs", process.pid, ending, resumed)
            self.replica = self._outbox = None
            self.has_died = death is not None
            self._reports_to.on_worker_gone(self.id, death)
            outbox.close()
            sender.close()
            await process.stop(gently=death is None)
        if death and not self.ready.done():
            await asyncio.sleep(LAST_MESSAGE_SECONDS)
        return self._start_failure or f"the worker process {process.pid} {ending}"

    async def _watch(
        self, process: WorkerProcess, until: asyncio.Future[None] | None = None
    ) -> tuple[Death, str] | None:
        tick, limit = self._settings.heartbeat_seconds, self._settings.stall_timeout
        ends: list[asyncio.Future[Any]] = [
            process.exit,
            self._stopping,
            *([until] if until else []),
        ]
        while max(self._silent_seconds, self._stuck_seconds) < limit:
            if (await asyncio.wait(ends, timeout=tick, return_when=asyncio.FIRST_COMPLETED))[0]:
                if not process.exit.done():
                    return None
                return Death.CRASHED if process.has_crashed else Death.KILLED, process.ending
            if self._is_cut_off():
                return Death.KILLED, "lost its temporary folder before it was connected"
            # Ticks are counted, as a clock would also count the time that the front was held up.
            if self.replica:
                self.served_seconds += tick
                self._silent_seconds += tick
                lag = max(self._silent_seconds, self._stuck_seconds)
                self.replica.update(is_responsive=lag < UNRESPONSIVE_SHARE * limit)
            else:  # loading can be silent for hours
                self._silent_seconds = self._silent_seconds + tick if process.is_frozen else 0
        if self._stuck_seconds >= limit:
            return Death.CRASHED, f"made no progress for {limit:g} s"
        return Death.KILLED, f"did not answer for {limit:g} s"

    def _is_cut_off(self) -> bool:
        """Sockets that are connected outlast their folder. Others would wait for ever."""
        is_connected = self._has_had_commands or self.served_seconds > CONNECTING_SECONDS
        return not is_connected and not Path(self._settings.socket_dir, "settings.json").exists()
