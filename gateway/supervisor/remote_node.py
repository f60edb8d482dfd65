"""The server's view of one connected `headrace worker`."""

import asyncio
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from gateway import log
from gateway.scheduler.crashes import Death
from gateway.scheduler.replica import ReplicaState
from gateway.workers import messages
from gateway.workers.hub import Send
from gateway.workers.status import ReplicaStatus, SessionEnd, SessionUse, WorkerSpec
from gateway.workers.tunnel import Tunnel
from shared.control import OpenSession, command_address, report_address
from shared.errors import StartError

_LOADING = ReplicaStatus(0, ReplicaState.LOADING, 0, 0, [], None)


class RemoteNode:
    def __init__(
        self,
        register: messages.Register,
        spec: WorkerSpec,
        numbers: list[int],
        send: Send,
        on_change: Callable[[], None],
    ) -> None:
        """Its replicas have the `numbers`, among those of the model's remote replicas."""
        self.model, self.instance = register.model, register.instance
        self.spec = spec
        self.numbers = numbers
        self.name = f"the worker on {register.host[:255]!r}"
        self.failure: str | None = None
        self.is_connected = True
        self._host = register.host[:255]
        self._send = send
        self._on_change = on_change
        self._status = messages.NodeStatus([_LOADING] * len(numbers), {})
        self._tunnels: dict[int, Tunnel] = {}  # by session
        self._restarted: asyncio.Future[str | None] | None = None
        self._silent_seconds = 0.0
        self._is_dismissed = False

    # For the hub.

    def take(self, message: messages.ToFront) -> None:
        self._silent_seconds = 0
        match message:
            case messages.Tunnelled() if tunnel := self._tunnels.get(message.session):
                tunnel.deliver(message.data)
            case messages.NodeStatus():
                self._status = message
                self._on_change()
            case messages.Restarted():
                self._end_restart(message.trouble)
            case messages.GivingUp():
                self.failure = message.reason
                log.error("No engine can start in %s: %r", self.name, message.reason)

    def tick(self, seconds: float) -> bool:
        """False once it is stuck, or its connection has ended, which only a send can show."""
        is_connected = not self._silent_seconds or self._send(messages.Probe())
        self._silent_seconds += seconds
        is_alive = is_connected and self._silent_seconds < self.spec.stall_timeout
        return is_alive and not self._is_dismissed

    def leave(self) -> None:
        log.info("The link to %s has ended", self.name)
        self.is_connected = False
        self._end_restart(None)
        self._on_change()

    # For the pool.

    def statuses(self) -> list[ReplicaStatus]:
        return [
            replace(status, number=number, pid=None, host=self._host, node=self.instance)
            for number, status in zip(self.numbers, self._status.replicas, strict=False)
        ]

    def open_session(self, worker: int, opening: OpenSession) -> None:
        session, folder = opening.session, opening.folder
        self._send(messages.OpenTunnel(session, opening.front, worker))
        forward = partial(self._forward, session)
        self._tunnels[session] = Tunnel(command_address(folder), report_address(folder), forward)

    def note_use(self, session: int, use: SessionUse) -> None:
        self._send(messages.Use(session, use))

    def close_session(self, worker: int, session: int) -> SessionEnd:
        self._tunnels.pop(session).close()
        self._send(messages.CloseTunnel(session))
        was_serving = any(w.id == worker for r in self._status.replicas for w in r.workers)
        if was_serving and not (self.is_connected or self._is_dismissed):
            return SessionEnd(Death.KILLED, self.instance)  # a job can kill a whole machine
        return SessionEnd(self._status.deaths.get(worker))

    async def replace(self) -> None:
        self._restarted = asyncio.Future()
        if self.is_connected:
            self._send(messages.Restart())
            if trouble := await self._restarted:
                raise StartError(trouble)

    async def stop(self) -> None:
        """It will connect again, and be given the settings that are wanted then."""
        self._is_dismissed = True

    def _forward(self, session: int, data: bytes) -> None:
        self._send(messages.Tunnelled(session, data))

    def _end_restart(self, trouble: str | None) -> None:
        if self._restarted and not self._restarted.done():
            self._restarted.set_result(trouble)
