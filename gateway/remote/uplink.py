"""Stands where a front's dispatcher would, and passes all between a worker's pool and its front."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

from gateway.pool.supervisor import Supervisor
from gateway.queue.blame import Death
from gateway.queue.replica import Replica
from gateway.remote.messages import Emptied, Offer, Orders, Roster, SeatState, Upward, Withdrawal
from shared.capabilities import Capabilities
from shared.errors import Failure
from shared.wire import Forget, Prepared, Step

_terms = itertools.count(1)


@dataclass
class _Engine:
    replica: Replica
    capabilities: Capabilities
    term: int = 0
    may_have_jobs: bool = False


class Uplink:
    is_closing = False

    def __init__(self, send: Callable[[Upward], None]) -> None:
        self.capabilities: Capabilities | None = None
        self.supervisors: list[Supervisor] = []
        self._send = send
        self._is_linked = False
        self._engines: dict[int, _Engine] = {}  # by worker
        self._roster: Roster | None = None

    @property
    def is_serving(self) -> bool:
        return self._is_linked and any(e.replica.takes_jobs for e in self._engines.values())

    # For the link.

    def set_linked(self, is_linked: bool) -> None:
        """Either way, the front has given the engines' jobs to others."""
        self._is_linked, self._roster = is_linked, None
        for engine in self._engines.values():
            self._begin_term(engine)

    def take(self, message: Orders | Emptied) -> None:
        for engine in self._engines.values():
            if engine.term == message.term and isinstance(message, Emptied):
                engine.may_have_jobs = False
            elif engine.term == message.term and isinstance(message, Orders):
                for command in message.commands:
                    engine.replica.send(command)

    # For the pool.

    def on_hello(self, worker: int, replica: Replica, capabilities: Capabilities) -> None:
        self.capabilities = capabilities
        self._engines[worker] = _Engine(replica, capabilities)
        self._begin_term(self._engines[worker])

    def on_prepared(self, prepared: Prepared) -> None:
        self._tell(prepared)

    def on_step(self, step: Step) -> None:
        self._tell(step)

    def on_worker_gone(self, worker: int, death: Death | None) -> None:
        if engine := self._engines.pop(worker, None):
            self._tell(Withdrawal(engine.term, death))

    def has_jobs_on(self, worker: int) -> bool:
        return worker in self._engines and self._engines[worker].may_have_jobs

    def tick(self, seconds: float) -> None:
        engines = self._engines.values()
        terms: dict[Replica | None, int] = {engine.replica: engine.term for engine in engines}
        roster = Roster(
            [
                SeatState(s.state, s.restarts, s.deaths, terms.get(s.replica))
                for s in self.supervisors
            ],
            [engine.term for engine in engines if not engine.replica.is_responsive],
            [engine.term for engine in engines if engine.replica.is_retiring],
        )
        if roster != self._roster:
            self._roster = roster
            self._tell(roster)

    def expect_replicas(self, count: int) -> None:
        self.tick(0)

    def end_all(self, failure: Failure) -> None:
        """The jobs are the front's, and it has other workers or waits for one."""

    def _begin_term(self, engine: _Engine) -> None:
        engine.term, engine.may_have_jobs = next(_terms), self._is_linked
        engine.replica.send(Forget(engine.term))
        self._tell(Offer(engine.term, engine.capabilities, engine.replica.weights_epoch))

    def _tell(self, message: Upward) -> None:
        if self._is_linked:
            self._send(message)
