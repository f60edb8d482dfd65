"""Keeps one session open between a front and each loaded worker of its pools."""

import itertools
import time
from dataclasses import dataclass, field

from msgspec.structs import replace

from gateway import log
from gateway.supervisor.folders import PrivateFolder
from gateway.supervisor.hosts import ReplicaHost
from gateway.supervisor.pool import Pool
from gateway.workers.status import PoolStatus, SessionEnd, SessionUse
from shared.control import OpenSession

# A session that is not answered in this time is opened anew. Its folder may have been removed.
ATTACH_SECONDS = 5

_ids = itertools.count(1)


@dataclass
class _Session:
    folder: str
    id: int = field(default_factory=_ids.__next__)
    opened_at: float = field(default_factory=time.monotonic)
    use: SessionUse = field(default_factory=SessionUse)

    @property
    def is_answered(self) -> bool:
        return self.use.is_accepted or bool(self.use.refusal)


class Sessions:
    """Of one front with one pool."""

    def __init__(self, front: int, pool: Pool, folder: PrivateFolder) -> None:
        self.pool = pool
        self._front = front
        self._folder = folder
        self._open: dict[tuple[ReplicaHost, int], _Session] = {}  # by host and worker

    @property
    def are_answered(self) -> bool:
        return all(session.is_answered for session in self._open.values())

    def note_uses(self, uses: dict[int, SessionUse]) -> None:
        for (host, _), session in self._open.items():
            if (use := uses.get(session.id, session.use)) != session.use:
                session.use = use
                host.note_use(session.id, use)

    def update(self) -> PoolStatus:
        """Send the result to the front."""
        statuses, overdue = self.pool.statuses(), time.monotonic() - ATTACH_SECONDS
        loaded = {(host, worker.id) for host, status in statuses for worker in status.workers}
        ended = {
            session.id: self._close(*key)
            for key, session in list(self._open.items())
            if key not in loaded or (not session.is_answered and session.opened_at < overdue)
        }
        replicas = []
        for host, status in statuses:
            workers = []
            for worker in status.workers:
                if session := self._open.get((host, worker.id)) or self._begin(host, worker.id):
                    workers.append(replace(worker, session=session.id, folder=session.folder))
            replicas.append(replace(status, workers=workers))
        pool = self.pool
        return PoolStatus(replicas, ended, pool.failure, pool.has_served, pool.is_on_standby)

    def close(self) -> PoolStatus:
        ended = {session.id: self._close(*key) for key, session in list(self._open.items())}
        return PoolStatus([], ended, "its workers have been replaced", is_awaited=False)

    def _begin(self, host: ReplicaHost, worker: int) -> _Session | None:
        try:
            self._open[host, worker] = session = _Session(self._folder.add())
        except OSError as error:  # the next update tries again
            log.error("No front can attach to %s without a temporary folder: %s", host.name, error)
            return None
        host.open_session(worker, OpenSession(session.id, self._front, session.folder))
        return session

    def _close(self, host: ReplicaHost, worker: int) -> SessionEnd:
        session = self._open.pop((host, worker))
        self._folder.remove(session.folder)
        return host.close_session(worker, session.id)
