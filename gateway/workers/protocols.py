"""What the two ends of the attach protocol need from the scheduler and the supervisor."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from gateway.scheduler.crashes import Death
from gateway.scheduler.replica import Replica, ReplicaState
from shared.capabilities import Capabilities
from shared.errors import Failure
from shared.settings import EngineSettings
from shared.wire import PrepareResults, Step


class WorkerListener(Protocol):
    """What workers report to: a front's `Dispatcher`, or the `Uplink` to one."""

    capabilities: Capabilities | None

    @property
    def is_closing(self) -> bool: ...

    def on_hello(self, worker: int, replica: Replica, capabilities: Capabilities) -> None: ...

    def on_prepared(self, results: PrepareResults) -> None: ...

    def on_step(self, step: Step) -> None: ...

    def on_worker_gone(self, worker: int, death: Death | None) -> object: ...

    def has_jobs_on(self, worker: int) -> bool: ...

    def expect_replicas(self, count: int) -> None: ...

    def tick(self, seconds: float) -> None: ...

    def end_all(self, failure: Failure) -> None: ...


class ReplicaHandle(Protocol):
    """One replica of a model, on any machine. It outlasts its workers."""

    number: int
    restarts: int
    deaths: int  # of workers that nobody had told to stop
    host: str | None  # none for this machine

    @property
    def state(self) -> ReplicaState: ...

    @property
    def replica(self) -> Replica | None: ...


class Node(Protocol):
    """Another machine, which supervises its own replicas."""

    name: str

    @property
    def handles(self) -> Sequence[ReplicaHandle]: ...

    async def replace(self) -> None:
        """Raises `StartError` if a new worker fails."""


@dataclass(frozen=True)
class PoolSettings:
    engine: EngineSettings
    replicas: int
    stall_timeout: float
    gpus: list[str]
    gathers_logs: bool  # or workers write to the same standard error themselves
    is_spread: bool  # the model has replicas on other machines too
    secret_variables: frozenset[str]  # which workers must not inherit


class NodePool(Protocol):
    """The pool that a node joins."""

    settings: PoolSettings
    nodes: list[Node]

    def new_worker_id(self) -> int: ...

    def free_numbers(self, count: int) -> list[int]: ...

    def review(self) -> None: ...
