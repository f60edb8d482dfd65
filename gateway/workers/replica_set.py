"""One model's replicas as a front sees them. It attaches to each worker that it is told of."""

import asyncio
import itertools
import logging
from collections.abc import Callable, Iterator
from typing import NamedTuple, cast

from gateway import log
from gateway.scheduler.crashes import ScoreChanges
from gateway.scheduler.dispatcher import Dispatcher
from gateway.scheduler.replica import Replica, ReplicaState
from gateway.workers.attachment import Attachment
from gateway.workers.status import PoolStatus, ReplicaStatus, SessionEnd
from shared.capabilities import Capabilities
from shared.errors import ErrorCode, Failure
from shared.weight_sync import Synced
from shared.wire import AdapterTried, Hello, PrepareResults, Report, Step

MAX_REMEMBERED_NODES = 4096

NO_ENGINE = Failure(ErrorCode.ENGINE_LOST, "The engine stopped, and cannot be started again.")

_OF_THE_MODEL = ("vocab_size", "eos_token_ids")
# A job that one replica has accepted must be able to go on in any other.
_OF_THE_ENGINE = ("engine", "max_model_len", "max_logprobs", "tasks", "options", "pooler")


class ReplicaHandle(NamedTuple):
    """One replica, on any machine. It outlasts its workers."""

    status: ReplicaStatus
    worker: Attachment | None  # while it serves

    @property
    def replica(self) -> Replica | None:
        return self.worker.replica if self.worker else None

    @property
    def is_ready(self) -> bool:
        return self.state is ReplicaState.READY

    @property
    def state(self) -> ReplicaState:
        if self.status.state is ReplicaState.UNLOADING:
            return self.status.state
        if replica := self.replica:
            return replica.state
        return self.status.state if self.status.serving is None else ReplicaState.LOADING


class ReplicaSet:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self.attachments: dict[int, Attachment] = {}  # by session
        self.first_ready: asyncio.Future[Capabilities] = asyncio.Future()
        self.failure: str | None = None  # while every replica has given up
        self.is_awaited = False  # requests wait for its first worker, and are not refused
        self.has_been_on_standby = False
        self.blameless_deaths = 0  # that are still to be put down to another front's jobs
        self._dispatcher = dispatcher
        self._statuses: list[ReplicaStatus] = []
        self._lost_nodes: dict[str, ScoreChanges] = {}

    @property
    def handles(self) -> list[ReplicaHandle]:
        handles = []
        for status in self._statuses:
            sessions = [w.session for w in status.workers if w.id == status.serving]
            worker = self.attachments.get(sessions[0]) if sessions else None
            handles.append(ReplicaHandle(status, worker if worker and worker.replica else None))
        return handles

    @property
    def state(self) -> str:
        """Of the model as a whole."""
        states = {handle.state for handle in self.handles}
        if self.failure:
            return "failed"
        if ReplicaState.READY in states:
            return "loaded"
        if ReplicaState.UNLOADING in states:
            return "unloading"
        return "unloaded" if states == {ReplicaState.UNLOADED} else "loading"

    def update(self, pool: PoolStatus, listen: Callable[[str, bool], None]) -> None:
        self._statuses = pool.replicas
        self.has_been_on_standby |= pool.is_on_standby
        self.is_awaited = pool.is_awaited and not (pool.failure or self.first_ready.done())
        ended = [(self.attachments.pop(session), end) for session, end in pool.ended.items()]
        for attachment, _ in ended:
            if attachment.replica:
                attachment.replica.update(retire=True)  # or one would get the jobs of another
        for attachment, end in ended:
            self._detach(attachment, end)
            listen(attachment.status.folder, False)
        for replica in pool.replicas:
            if changes := self._lost_nodes.pop(replica.node, None):
                self._dispatcher.revert(changes)  # it has come back, so no job had killed it
            for worker in replica.workers:
                if worker.session not in self.attachments:
                    listen(worker.folder, True)
                    name = f"of the worker on {replica.host!r}" if replica.host else "here"
                    self.attachments[worker.session] = Attachment(worker, name, bool(replica.host))
                self.attachments[worker.session].status = worker
                self._follow_status(self.attachments[worker.session])
        states = [replica.state for replica in pool.replicas]
        self._dispatcher.expect_replicas(
            len(states) - states.count(ReplicaState.FAILED), pool.is_on_standby
        )
        if pool.failure and not self.failure:
            self._dispatcher.end_all(NO_ENGINE)
        self.failure = pool.failure

    def on_reports(self, attachment: Attachment, reports: list[Report]) -> None:
        for kind, alike in itertools.groupby(reports, type):
            if kind is Step:
                self._dispatcher.on_step(*cast(Iterator[Step], alike))
            else:
                for report in alike:
                    self._on_report(attachment, report)

    def _on_report(self, attachment: Attachment, report: Report) -> None:
        match report:
            case PrepareResults():
                self._dispatcher.on_prepared(report)
            case Synced():
                attachment.on_synced(report)
            case AdapterTried():
                attachment.on_adapter_tried(report)
            case Hello():
                attachment.refusal = self._objection_to(attachment, report.capabilities)
                if attachment.refusal:
                    log.warning("A worker was refused: %s", attachment.refusal)
                else:
                    attachment.capabilities = report.capabilities
                    attachment.first_weights = report.weights
                    self._follow_status(attachment)

    def _objection_to(self, attachment: Attachment, offered: Capabilities) -> str | None:
        accepted = [other.capabilities for other in self.attachments.values()]
        known = self._dispatcher.capabilities or next(filter(None, accepted), offered)
        is_needed = self._dispatcher.is_in_service or any(accepted)
        for fact in _OF_THE_MODEL + (_OF_THE_ENGINE if attachment.is_remote and is_needed else ()):
            if (theirs := getattr(offered, fact)) != (ours := getattr(known, fact)):
                return f"the worker's {fact} is {theirs}, and the server's is {ours}"
        return None

    def _follow_status(self, attachment: Attachment) -> None:
        """A worker gets jobs only once the supervisor counts it, so that /health agrees."""
        status, engine = attachment.status, attachment.capabilities
        if engine is None or status.state is ReplicaState.LOADING:
            return
        is_new = attachment.replica is None
        attachment.replica = replica = attachment.replica or Replica(
            engine.max_num_seqs,
            status.weights_epoch,
            attachment.outbox.send,
            engine.max_loras,
            engine.prefix_cache_tokens,
        )
        replica.update(
            is_responsive=status.state is not ReplicaState.STALLED,
            retire=status.state in (ReplicaState.RESTARTING, ReplicaState.UNLOADING),
        )
        if not is_new:
            return
        if attachment.is_remote:
            others = self._dispatcher.weights_epochs - {status.weights_epoch}
            if others and not self._dispatcher.updates.latest:
                message = "No stream can move to or from a replica %s, whose weights differ"
                log.warning(message, attachment.name)
            log.info("A replica %s is ready", attachment.name)
        replica.loaded_update = attachment.first_weights
        self._dispatcher.on_hello(status.session, replica, engine)
        if not self.first_ready.done():
            self.first_ready.set_result(engine)
            self.is_awaited = False

    def _detach(self, attachment: Attachment, end: SessionEnd) -> None:
        death, replica = end.death, attachment.replica
        if replica and (death or attachment.is_remote):
            level, ending = (logging.WARNING, "is lost") if death else (logging.INFO, "has left")
            jobs = len(replica.running)
            log.log(level, "A replica %s %s, with %d jobs", attachment.name, ending, jobs)
        attachment.close()
        if death and self.blameless_deaths:
            self.blameless_deaths -= 1
            death = None
        changes = self._dispatcher.on_worker_gone(attachment.status.session, death)
        if end.lost_node:
            self._lost_nodes.setdefault(end.lost_node, []).extend(changes)
            if len(self._lost_nodes) > MAX_REMEMBERED_NODES:
                del self._lost_nodes[next(iter(self._lost_nodes))]
