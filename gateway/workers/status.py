"""What fronts and supervisors know of workers. Each message gives the whole state, not a change."""

from typing import Any

from msgspec import Struct

from gateway.scheduler.crashes import Death
from gateway.scheduler.replica import ReplicaState


class WorkerSpec(Struct, frozen=True):
    """What a front wants of a model's workers. It attaches to no others."""

    protocol: int
    engine: dict[str, Any]  # `EngineSettings`
    stall_timeout: float
    is_spread: bool  # the model has replicas on other machines too


class WorkerStatus(Struct, frozen=True):
    """Of a worker that has loaded its model."""

    id: int
    state: ReplicaState  # it is `loading` until a front has accepted it
    weights_epoch: str
    # For one front.
    session: int = 0
    folder: str = ""


class ReplicaStatus(Struct, frozen=True):
    number: int
    state: ReplicaState
    restarts: int
    deaths: int  # of workers that nobody had told to stop
    workers: list[WorkerStatus]  # during a restart, it has two
    serving: int | None  # the id of one of those
    pid: int | None = None  # on this machine
    host: str | None = None  # of another machine
    node: str = ""  # the same for as long as that machine's `headrace worker` runs
    progress: str = ""  # of a worker that is loading


class SessionEnd(Struct, frozen=True):
    death: Death | None = None  # none if the worker was told to go
    lost_node: str = ""  # set if only the link is known to have ended


class PoolStatus(Struct, frozen=True):
    replicas: list[ReplicaStatus]
    ended: dict[int, SessionEnd]  # by session, since the last status
    failure: str | None  # while every replica has given up
    is_awaited: bool  # clients may have been served by it, so they wait while it loads
    is_on_standby: bool = False  # it is unloaded, or is on its way there or back


class SessionUse(Struct, frozen=True):
    """What a front says of one of its sessions."""

    is_accepted: bool = False
    refusal: str | None = None  # why the worker must be stopped
    is_drained: bool = False  # the worker is leaving, and this front has no job to finish on it
