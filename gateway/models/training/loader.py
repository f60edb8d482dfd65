"""Has each worker load the latest weights: at an update, and whenever one comes without them."""

import asyncio
import secrets

from msgspec.structs import replace

from gateway import log
from gateway.scheduler.dispatcher import Dispatcher
from gateway.scheduler.replica import ReplicaState
from gateway.supervisor.client import SupervisorClient
from gateway.workers.attachment import Attachment
from gateway.workers.replica_set import ReplicaSet
from shared.errors import ErrorCode, RequestError, invalid
from shared.weight_sync import CopyCheckpoint, LoadWeights, ResetCache, WeightVersion

RETRY_SECONDS = 5


def new_version(label: str) -> WeightVersion:
    """Records and remote workers outlast the server, so a count could not tell two apart."""
    return WeightVersion(secrets.token_hex(8), label)


class WeightLoader:
    def __init__(
        self,
        replicas: ReplicaSet,
        dispatcher: Dispatcher,
        supervisor: SupervisorClient,
        seconds: float,
    ) -> None:
        """A worker that takes longer than `seconds` over a command is replaced."""
        self._replicas = replicas
        self._dispatcher = dispatcher
        self._updates = dispatcher.updates
        self._supervisor = supervisor
        self._seconds = seconds
        self._loads: dict[Attachment, asyncio.Task[None]] = {}
        self._troubles: dict[Attachment, str] = {}  # that have been logged

    @property
    def workers(self) -> list[Attachment]:
        """Those that serve, or will once they have the weights."""
        attached = self._replicas.attachments.values()
        return [w for w in attached if w.replica and w.replica.state is not ReplicaState.RESTARTING]

    def load_where_stale(self) -> None:
        self._troubles = {w: t for w, t in self._troubles.items() if w.replica}
        for worker in self.workers:
            if worker.replica and worker.replica.is_stale and worker not in self._loads:
                self._loads[worker] = asyncio.create_task(self._load(worker))

    async def until_loaded(self) -> None:
        """A worker that dies meanwhile is not waited for: its successor loads them too."""
        while self._loads:
            await asyncio.wait(self._loads.values())

    async def copy_checkpoint(self, source: str, label: str) -> WeightVersion:
        """On each machine that has a replica. Nothing that serves is changed."""
        version, workers = new_version(label), self.workers
        command = CopyCheckpoint(version.id, source, self._updates.latest_id)
        answers = await asyncio.gather(*(w.sync(command, self._seconds) for w in workers))
        for worker, answer in zip(workers, answers, strict=True):
            if answer and answer.trouble:
                where = f" by the replica {worker.name}" if worker.is_remote else ""
                message = f"The checkpoint at `model_path` was refused{where}: {answer.trouble}."
                raise invalid("model_path", message)
        if not (digests := {answer.digest for answer in answers if answer}):
            raise RequestError(ErrorCode.ENGINE_LOST, "No worker is there to read the checkpoint.")
        if len(digests) > 1:
            raise invalid("model_path", "The replicas have different files at `model_path`.")
        return replace(version, source=source, digest=digests.pop())

    async def reset_caches(self) -> bool:
        answers = await asyncio.gather(*(w.sync(ResetCache(), self._seconds) for w in self.workers))
        return not any(answer and answer.trouble for answer in answers)

    async def _load(self, worker: Attachment) -> None:
        # After a reload, this front's latest may be older than what the next front has loaded.
        is_leading, answer = not self._supervisor.is_released, None
        try:
            if version := self._updates.latest:
                answer = await worker.sync(LoadWeights(version, is_leading), self._seconds)
            elif is_leading:
                await worker.dismiss("it has weights from the trainer of an earlier server")
        finally:
            del self._loads[worker]
        if not (version and answer and worker.replica):
            return
        if answer.weights == version.id:
            self._dispatcher.on_weights_loaded(worker.replica, version.id)
        elif answer.trouble:
            if self._troubles.get(worker) != answer.trouble:
                self._troubles[worker] = answer.trouble
                message = "A replica %s stays stale, as it cannot get the trainer's weights: %s"
                log.error(message, worker.name, answer.trouble)
            asyncio.get_running_loop().call_later(RETRY_SECONDS, self.load_where_stale)
