"""What a replica on this machine and a node on another have in common."""

from collections.abc import Sequence
from typing import Protocol

from gateway import log
from gateway.scheduler.replica import ReplicaState
from gateway.workers.status import ReplicaStatus, SessionEnd, SessionUse
from shared.control import OpenSession
from shared.errors import StartError


class ReplicaHost(Protocol):
    @property
    def name(self) -> str: ...

    def statuses(self) -> list[ReplicaStatus]: ...

    def open_session(self, worker: int, opening: OpenSession) -> None: ...

    def note_use(self, session: int, use: SessionUse) -> None: ...

    def close_session(self, worker: int, session: int) -> SessionEnd: ...

    async def replace(self) -> None:
        """Raises `StartError` if a new worker fails. The old one then stays, if it could."""

    async def stop(self) -> None: ...


def is_ready(host: ReplicaHost) -> bool:
    return any(status.state is ReplicaState.READY for status in host.statuses())


async def replace_workers(hosts: Sequence[ReplicaHost]) -> str | None:
    """One at a time. The result is why it stopped short."""
    log.info("Replacing the workers, one at a time")
    for host in sorted(hosts, key=is_ready):  # the last good worker goes last
        try:
            await host.replace()
        except StartError as error:
            log.error("The restart stops at %s: %s", host.name, error)
            return f"{host.name} did not start: {error}"
    log.info("Every worker has been replaced")
    return None
