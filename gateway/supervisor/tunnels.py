"""A node's ends of the sessions that fronts have with its workers."""

from collections.abc import Callable
from typing import NamedTuple

from gateway.supervisor.folders import PrivateFolder
from gateway.supervisor.replica import ReplicaSupervisor
from gateway.workers import messages
from gateway.workers.tunnel import Tunnel
from shared.control import OpenSession, command_address, report_address


class _End(NamedTuple):
    replica: ReplicaSupervisor
    worker: int
    folder: str
    tunnel: Tunnel


class Tunnels:
    def __init__(self, folder: PrivateFolder, send: Callable[[messages.ToFront], None]) -> None:
        self._folder = folder
        self._send = send
        self._ends: dict[int, _End] = {}  # by session

    def take(self, message: messages.ToNode, replicas: list[ReplicaSupervisor]) -> None:
        """A message may be about a worker that has just gone, which the server will hear."""
        match message:
            case messages.Tunnelled() if end := self._ends.get(message.session):
                end.tunnel.deliver(message.data)
            case messages.Use() if end := self._ends.get(message.session):
                end.replica.note_use(message.session, message.use)
            case messages.CloseTunnel() if message.session in self._ends:
                self._close(message.session)
            case messages.OpenTunnel():
                for replica in replicas:
                    if message.worker in replica.workers:
                        self._open(message, replica)

    def close_all(self) -> None:
        for session in list(self._ends):
            self._close(session)

    def _open(self, message: messages.OpenTunnel, replica: ReplicaSupervisor) -> None:
        session, folder = message.session, self._folder.add()
        tunnel = Tunnel(
            report_address(folder),
            command_address(folder),
            lambda data: self._send(messages.Tunnelled(session, data)),
        )
        self._ends[session] = _End(replica, message.worker, folder, tunnel)
        replica.open_session(message.worker, OpenSession(session, message.front, folder))

    def _close(self, session: int) -> None:
        end = self._ends.pop(session)
        end.replica.close_session(end.worker, session)
        end.tunnel.close()
        self._folder.remove(end.folder)
