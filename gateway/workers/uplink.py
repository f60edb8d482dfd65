"""Stands where a front's dispatcher would, and passes all between a worker's pool and its front."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gateway.scheduler.crashes import Death
from gateway.scheduler.replica import Replica
from gateway.workers import messages
from gateway.workers.protocols import ReplicaHandle
from shared.capabilities import Capabilities
from shared.errors import Failure
from shared.wire import PrepareResults, ResetSession, Step

_session_ids = itertools.count(1)


@dataclass
class _Engine:
    replica: Replica
    capabilities: Capabilities
    session: int = 0
    may_have_jobs: bool = False


class Uplink:
    is_closing = False

    def __init__(self, send: Callable[[messages.ToFront], None]) -> None:
        self.capabilities: Capabilities | None = None
        self.handles: Sequence[ReplicaHandle] = ()
        self._send = send
        self._is_linked = False
        self._engines: dict[int, _Engine] = {}  # by worker
        self._status: messages.NodeStatus | None = None

    @property
    def is_serving(self) -> bool:
        return self._is_linked and any(e.replica.takes_jobs for e in self._engines.values())

    # For the link.

    def set_linked(self, is_linked: bool) -> None:
        """Either way, the front has given the engines' jobs to others."""
        self._is_linked, self._status = is_linked, None
        for engine in self._engines.values():
            self._begin_session(engine)

    def take(self, message: messages.Commands | messages.Drained) -> None:
        for engine in self._engines.values():
            if engine.session == message.session and isinstance(message, messages.Drained):
                engine.may_have_jobs = False
            elif engine.session == message.session and isinstance(message, messages.Commands):
                for command in message.commands:
                    engine.replica.send(command)

    # For the pool.

    def on_hello(self, worker: int, replica: Replica, capabilities: Capabilities) -> None:
        self.capabilities = capabilities
        self._engines[worker] = _Engine(replica, capabilities)
        self._begin_session(self._engines[worker])

    def on_prepared(self, results: PrepareResults) -> None:
        self._tell(results)

    def on_step(self, step: Step) -> None:
        self._tell(step)

    def on_worker_gone(self, worker: int, death: Death | None) -> None:
        if engine := self._engines.pop(worker, None):
            self._tell(messages.ReplicaGone(engine.session, death))

    def has_jobs_on(self, worker: int) -> bool:
        return worker in self._engines and self._engines[worker].may_have_jobs

    def tick(self, seconds: float) -> None:
        engines = self._engines.values()
        sessions: dict[Replica | None, int] = {engine.replica: engine.session for engine in engines}
        status = messages.NodeStatus(
            [
                messages.ReplicaStatus(s.state, s.restarts, s.deaths, sessions.get(s.replica))
                for s in self.handles
            ],
            {engine.session: engine.replica.state for engine in engines},
        )
        if status != self._status:
            self._status = status
            self._tell(status)

    def expect_replicas(self, count: int) -> None:
        self.tick(0)

    def end_all(self, failure: Failure) -> None:
        """The jobs are the front's, and it has other workers or waits for one."""

    def _begin_session(self, engine: _Engine) -> None:
        engine.session, engine.may_have_jobs = next(_session_ids), self._is_linked
        engine.replica.send(ResetSession(engine.session))
        self._tell(
            messages.ReplicaReady(engine.session, engine.capabilities, engine.replica.weights_epoch)
        )

    def _tell(self, message: messages.ToFront) -> None:
        if self._is_linked:
            self._send(message)
