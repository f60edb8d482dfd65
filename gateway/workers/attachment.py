"""A front's side of a session with one worker, on this machine or another."""

import asyncio
import itertools
import logging
from typing import Any

from gateway import log
from gateway.scheduler.replica import Replica, ReplicaState
from gateway.workers.outbox import Outbox
from gateway.workers.status import SessionUse, WorkerStatus
from shared.capabilities import Capabilities
from shared.channels import Sender
from shared.control import command_address
from shared.weight_sync import Sync, SyncCommand, Synced
from shared.wire import AdapterTried, Attach, Commands, TryAdapter


class Attachment:
    def __init__(self, status: WorkerStatus, name: str, is_remote: bool) -> None:
        self.status = status
        self.name = name
        self.is_remote = is_remote
        self.capabilities: Capabilities | None = None  # once the front has accepted the worker
        self.replica: Replica | None = None  # while it serves
        self.refusal: str | None = None
        self.first_weights = ""  # the update that it had when it said hello
        self._sender: Sender[Commands] = Sender(command_address(status.folder))
        self.outbox = Outbox(lambda commands: self._sender.send(Commands(status.session, commands)))
        self._synced: asyncio.Future[Synced] | None = None
        self._syncing = asyncio.Lock()
        self._tries: dict[int, asyncio.Future[AdapterTried]] = {}
        self._try_ids = itertools.count()
        self._closed: asyncio.Future[None] = asyncio.Future()
        self.outbox.send(Attach(logging.getLevelName(log.getEffectiveLevel())))

    @property
    def use(self) -> SessionUse:
        replica, is_drained = self.replica, False
        if self.status.state is ReplicaState.RESTARTING:
            is_drained = not (replica and replica.jobs)
        elif self.status.state is ReplicaState.UNLOADING:
            is_drained = not (replica and replica.has_interactive_jobs)
        return SessionUse(
            is_accepted=self.capabilities is not None,
            refusal=self.refusal,
            is_drained=is_drained,
        )

    @property
    def gpu_uuids(self) -> list[str]:
        trainable = self.capabilities.trainable if self.capabilities else None
        return trainable.devices if trainable else []

    async def sync(self, command: SyncCommand, seconds: float) -> Synced | None:
        """None if it is gone. One that is stuck can only be replaced."""
        async with self._syncing:
            if self._closed.done():
                return None
            self._synced = answer = asyncio.Future[Synced]()
            self.outbox.send(Sync(command))
            ends: list[asyncio.Future[Any]] = [answer, self._closed]
            await asyncio.wait(ends, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
            if answer.done():
                return answer.result()
            await self.dismiss("it did not answer during a weight update")
            return None

    async def try_adapter(self, source: str) -> AdapterTried | None:
        """None if it is gone."""
        if not self._closed.done():
            self._tries[number := next(self._try_ids)] = answer = asyncio.Future[AdapterTried]()
            self.outbox.send(TryAdapter(number, source))
            ends: list[asyncio.Future[Any]] = [answer, self._closed]
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            if answer.done():
                return answer.result()
        return None

    def on_adapter_tried(self, answer: AdapterTried) -> None:
        self._tries.pop(answer.id).set_result(answer)

    def on_synced(self, answer: Synced) -> None:
        if self._synced and not self._synced.done():
            self._synced.set_result(answer)

    async def dismiss(self, reason: str) -> None:
        """Have the supervisor replace the worker."""
        self.refusal = reason
        await asyncio.wait([self._closed])

    def close(self) -> None:
        self.replica = None
        self.outbox.close()
        self._sender.close()
        self._closed.set_result(None)
