"""The front's view of one connected `headrace worker`. It does no I/O."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass

from gateway import log
from gateway.scheduler.crashes import Death, ScoreChanges
from gateway.scheduler.dispatcher import Dispatcher
from gateway.scheduler.replica import Replica, ReplicaState
from gateway.workers import messages
from gateway.workers.outbox import Outbox
from gateway.workers.protocols import NodePool
from shared.capabilities import Capabilities
from shared.errors import StartError
from shared.wire import PrepareResults, Step

Send = Callable[[messages.ToNode], bool]  # false if the connection has ended

WORKER_IDS_PER_HOST = 100_000

_OF_THE_MODEL = ("vocab_size", "eos_token_ids")
# A job that one replica has accepted must be able to go on in any other.
_OF_THE_ENGINE = ("engine", "max_model_len", "max_logprobs", "tasks", "options", "pooler")


@dataclass
class _RemoteReplica:
    number: int
    host: str | None
    state: ReplicaState = ReplicaState.LOADING
    restarts: int = 0
    deaths: int = 0
    replica: Replica | None = None


@dataclass
class _AttachedEngine:
    worker: int  # its id in the dispatcher
    replica: Replica
    outbox: Outbox


class RemoteNode:
    def __init__(
        self, register: messages.Register, send: Send, pool: NodePool, dispatcher: Dispatcher
    ) -> None:
        self.name = f"the worker on {register.host[:255]!r}"
        self.handles = [
            _RemoteReplica(n, register.host[:255]) for n in pool.free_numbers(register.replicas)
        ]
        self._send = send
        self._pool = pool
        self._dispatcher = dispatcher
        self._engines: dict[int, _AttachedEngine] = {}  # by session
        self._restarted: asyncio.Future[str | None] | None = None
        self._silent_seconds = 0.0
        self._score_changes: ScoreChanges = []
        log.info("Welcoming %s", self.name)
        first_worker = (pool.new_worker_id() + 1) * WORKER_IDS_PER_HOST
        send(messages.Welcome(pool.settings.engine, pool.settings.stall_timeout, first_worker))
        pool.nodes.append(self)
        pool.review()

    def take(self, message: messages.ToFront) -> None:
        self._silent_seconds = 0
        match message:
            case Step() if engine := self._engines.get(message.session):
                message.worker = engine.worker
                self._dispatcher.on_step(message)
            case PrepareResults() if engine := self._engines.get(message.session):
                message.worker = engine.worker
                self._dispatcher.on_prepared(message)
            case messages.ReplicaReady():
                self._attach(message)
            case messages.ReplicaGone():
                self._detach(message.session, message.death)
            case messages.NodeStatus():
                self._note(message)
            case messages.Restarted():
                self._end_restart(message.trouble)
            case messages.GivingUp():
                log.error("No engine can start in %s: %r", self.name, message.reason)

    def tick(self, seconds: float) -> bool:
        """False once it is stuck, or its connection has ended, which only a send can show."""
        for session, engine in self._engines.items():
            if engine.replica.state is ReplicaState.RESTARTING and not engine.replica.jobs:
                self._send(messages.Drained(session))
        is_connected = not self._silent_seconds or self._send(messages.Probe())
        self._silent_seconds += seconds
        return is_connected and self._silent_seconds < self._pool.settings.stall_timeout

    def leave(self) -> None:
        if not self._engines:
            log.info("The link to %s has ended", self.name)
        self._pool.nodes.remove(self)
        for engine in self._engines.values():
            engine.replica.update(retire=True)  # or one would get the jobs of another
        for session in list(self._engines):
            self._score_changes += self._detach(
                session, Death.KILLED
            )  # a job can kill a whole machine
        self._end_restart(None)
        self._pool.review()

    def on_return(self) -> None:
        """Its process has connected again, so no job had killed it."""
        self._dispatcher.revert(self._score_changes)
        self._score_changes = []

    async def replace(self) -> None:
        self._restarted = asyncio.Future()
        if self in self._pool.nodes:
            self._send(messages.Restart())
            if trouble := await self._restarted:
                raise StartError(trouble)

    def _attach(self, ready: messages.ReplicaReady) -> None:
        if known := self._dispatcher.capabilities:
            facts = _OF_THE_MODEL + (_OF_THE_ENGINE if self._dispatcher.is_in_service else ())
            _require_same(facts, ready.capabilities, known)
        if self._dispatcher.weights_epochs - {ready.weights_epoch}:
            log.warning("No stream can move to or from %s, whose weights differ", self.name)
        outbox = Outbox(lambda commands: self._send(messages.Commands(ready.session, commands)))
        replica = Replica(ready.capabilities.max_num_seqs, ready.weights_epoch, outbox.send)
        self._engines[ready.session] = engine = _AttachedEngine(
            self._pool.new_worker_id(), replica, outbox
        )
        log.info("A replica of %s is ready", self.name)
        self._dispatcher.on_hello(engine.worker, replica, ready.capabilities)
        self._pool.review()

    def _detach(self, session: int, death: Death | None) -> ScoreChanges:
        if (engine := self._engines.pop(session, None)) is None:
            return []
        level, ending = (logging.WARNING, "is lost") if death else (logging.INFO, "has left")
        jobs = len(engine.replica.running)
        log.log(level, "A replica of %s %s, with %d jobs", self.name, ending, jobs)
        engine.outbox.close()
        for handle in self.handles:
            if handle.replica is engine.replica:
                handle.state, handle.replica = ReplicaState.RESTARTING, None
        return self._dispatcher.on_worker_gone(engine.worker, death)

    def _note(self, status: messages.NodeStatus) -> None:
        replicas: dict[int | None, Replica] = {}
        for session, engine in self._engines.items():
            replicas[session] = engine.replica
            state = status.engines.get(session)
            is_responsive = state is not ReplicaState.STALLED
            engine.replica.update(
                is_responsive=is_responsive, retire=state is ReplicaState.RESTARTING
            )
        for handle, reported in zip(self.handles, status.replicas, strict=False):
            handle.state, handle.restarts, handle.deaths = (
                reported.state,
                reported.restarts,
                reported.deaths,
            )
            handle.replica = replicas.get(reported.session)
        self._pool.review()

    def _end_restart(self, trouble: str | None) -> None:
        if self._restarted and not self._restarted.done():
            self._restarted.set_result(trouble)


def _require_same(facts: tuple[str, ...], offered: Capabilities, known: Capabilities) -> None:
    for fact in facts:
        if (theirs := getattr(offered, fact)) != (ours := getattr(known, fact)):
            raise StartError(f"the worker's {fact} is {theirs}, and the server's is {ours}")
