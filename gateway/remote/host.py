"""The front's view of one connected `headrace worker`. It does no I/O."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass

from gateway.pool.outbox import Outbox
from gateway.pool.pool import Pool
from gateway.queue.blame import Charges, Death
from gateway.queue.dispatcher import Dispatcher
from gateway.queue.replica import Replica
from gateway.remote.messages import (
    Downward,
    Emptied,
    GivingUp,
    Knock,
    Offer,
    Orders,
    Probe,
    Restart,
    Restarted,
    Roster,
    Upward,
    Welcome,
    Withdrawal,
)
from shared.capabilities import Capabilities
from shared.errors import StartError
from shared.wire import Prepared, Step

Send = Callable[[Downward], bool]  # false if the connection has ended

WORKER_IDS_PER_HOST = 100_000

_OF_THE_MODEL = ("vocab_size", "eos_token_ids")
# A job that one replica has accepted must be able to go on in any other.
_OF_THE_ENGINE = ("engine", "max_model_len", "max_logprobs", "tasks", "options", "pooler")

log = logging.getLogger("headrace")


@dataclass
class RemoteSeat:
    number: int
    host: str | None
    state: str = "loading"
    restarts: int = 0
    deaths: int = 0
    replica: Replica | None = None


@dataclass
class _Engine:
    worker: int  # its id in the dispatcher
    replica: Replica
    outbox: Outbox


class Host:
    def __init__(self, knock: Knock, send: Send, pool: Pool, dispatcher: Dispatcher) -> None:
        self.name = f"the worker on {knock.host[:255]!r}"
        self.seats = [RemoteSeat(n, knock.host[:255]) for n in pool.free_numbers(knock.replicas)]
        self._send = send
        self._pool = pool
        self._dispatcher = dispatcher
        self._engines: dict[int, _Engine] = {}  # by term
        self._restarted: asyncio.Future[str | None] | None = None
        self._silent_seconds = 0.0
        self._charges: Charges = []
        log.info("Welcoming %s", self.name)
        first_worker = (pool.new_worker_id() + 1) * WORKER_IDS_PER_HOST
        send(Welcome(pool.settings.engine, pool.settings.stall_timeout, first_worker))
        pool.guests.append(self)
        pool.review()

    def take(self, message: Upward) -> None:
        self._silent_seconds = 0
        match message:
            case Step() if engine := self._engines.get(message.term):
                message.worker = engine.worker
                self._dispatcher.on_step(message)
            case Prepared() if engine := self._engines.get(message.term):
                message.worker = engine.worker
                self._dispatcher.on_prepared(message)
            case Offer():
                self._hire(message)
            case Withdrawal():
                self._dismiss(message.term, message.death)
            case Roster():
                self._note(message)
            case Restarted():
                self._end_restart(message.trouble)
            case GivingUp():
                log.error("No engine can start in %s: %r", self.name, message.reason)

    def look_after(self, seconds: float) -> bool:
        """False once it is stuck, or its connection has ended, which only a send can show."""
        for term, engine in self._engines.items():
            if engine.replica.is_retiring and not engine.replica.jobs:
                self._send(Emptied(term))
        is_connected = not self._silent_seconds or self._send(Probe())
        self._silent_seconds += seconds
        return is_connected and self._silent_seconds < self._pool.settings.stall_timeout

    def leave(self) -> None:
        if not self._engines:
            log.info("The link to %s has ended", self.name)
        self._pool.guests.remove(self)
        for engine in self._engines.values():
            engine.replica.is_responsive = False  # or one would get the jobs of another
        for term in list(self._engines):
            self._charges += self._dismiss(term, Death.KILLED)  # a job can kill a whole machine
        self._end_restart(None)
        self._pool.review()

    def on_return(self) -> None:
        """Its process has connected again, so no job had killed it."""
        self._dispatcher.pardon(self._charges)
        self._charges = []

    async def replace(self) -> None:
        self._restarted = asyncio.Future()
        if self in self._pool.guests:
            self._send(Restart())
            if trouble := await self._restarted:
                raise StartError(trouble)

    def _hire(self, offer: Offer) -> None:
        if known := self._dispatcher.capabilities:
            facts = _OF_THE_MODEL + (_OF_THE_ENGINE if self._dispatcher.is_in_service else ())
            _require_same(facts, offer.capabilities, known)
        if self._dispatcher.weights_epochs - {offer.weights_epoch}:
            log.warning("No stream can move to or from %s, whose weights differ", self.name)
        outbox = Outbox(lambda commands: self._send(Orders(offer.term, commands)))
        replica = Replica(offer.capabilities.max_num_seqs, offer.weights_epoch, outbox.send)
        self._engines[offer.term] = engine = _Engine(self._pool.new_worker_id(), replica, outbox)
        log.info("A replica of %s is ready", self.name)
        self._dispatcher.on_hello(engine.worker, replica, offer.capabilities)
        self._pool.review()

    def _dismiss(self, term: int, death: Death | None) -> Charges:
        if (engine := self._engines.pop(term, None)) is None:
            return []
        level, ending = (logging.WARNING, "is lost") if death else (logging.INFO, "has left")
        jobs = len(engine.replica.running)
        log.log(level, "A replica of %s %s, with %d jobs", self.name, ending, jobs)
        engine.outbox.close()
        for seat in self.seats:
            if seat.replica is engine.replica:
                seat.state, seat.replica = "restarting", None
        return self._dispatcher.on_worker_gone(engine.worker, death)

    def _note(self, roster: Roster) -> None:
        replicas: dict[int | None, Replica] = {}
        for term, engine in self._engines.items():
            replicas[term] = engine.replica
            engine.replica.is_responsive = term not in roster.unresponsive
            engine.replica.is_retiring = term in roster.retiring
        for seat, place in zip(self.seats, roster.places, strict=False):
            seat.state, seat.restarts, seat.deaths = place.state, place.restarts, place.deaths
            seat.replica = replicas.get(place.term)
        self._pool.review()

    def _end_restart(self, trouble: str | None) -> None:
        if self._restarted and not self._restarted.done():
            self._restarted.set_result(trouble)


def _require_same(facts: tuple[str, ...], offered: Capabilities, known: Capabilities) -> None:
    for fact in facts:
        if (theirs := getattr(offered, fact)) != (ours := getattr(known, fact)):
            raise StartError(f"the worker's {fact} is {theirs}, and the server's is {ours}")
