"""What a front and `headrace worker` tell each other, beside the engines' own messages.

An engine gets a new session id each time that it attaches. So what it reports about jobs from
before a disconnect is known to be late.
"""

from msgspec import Struct

from gateway.scheduler.crashes import Death
from gateway.scheduler.replica import ReplicaState
from shared.capabilities import Capabilities
from shared.settings import EngineSettings
from shared.wire import Command, PrepareResults, Step

MAX_MESSAGE_BYTES = 2**30


# From a worker to the front.


class Register(Struct, array_like=True, tag="Knock"):
    """This and `Refused` never change, nor their tags: by them, versions see that they differ."""

    protocol: int
    model: str
    host: str
    replicas: int
    instance: str  # the same for as long as its process lives


class ReplicaReady(Struct, array_like=True, tag=True):
    session: int
    capabilities: Capabilities
    weights_epoch: str


class ReplicaGone(Struct, array_like=True, tag=True):
    session: int
    death: Death | None


class ReplicaStatus(Struct, array_like=True):
    state: ReplicaState
    restarts: int
    deaths: int
    session: int | None


class NodeStatus(Struct, array_like=True, tag=True):
    """Sent when it changes."""

    replicas: list[ReplicaStatus]
    engines: dict[int, ReplicaState]  # by session; during a restart, a replica has two


class Restarted(Struct, array_like=True, tag=True):
    trouble: str | None


class GivingUp(Struct, array_like=True, tag=True):
    reason: str


class Probe(Struct, array_like=True, tag=True):
    """The front sends it to a silent worker, which sends it back."""


ToFront = (
    Register
    | ReplicaReady
    | ReplicaGone
    | NodeStatus
    | Restarted
    | GivingUp
    | Probe
    | Step
    | PrepareResults
)


# From the front to a worker.


class Welcome(Struct, array_like=True, tag=True):
    engine: EngineSettings
    stall_timeout: float
    first_worker: int = 0  # the id of its first engine, far from those of any other machine


class Refused(Struct, array_like=True, tag=True):
    reason: str


class Commands(Struct, array_like=True, tag=True):
    session: int
    commands: list[Command]


class Drained(Struct, array_like=True, tag=True):
    """A retiring engine has finished its jobs."""

    session: int


class Restart(Struct, array_like=True, tag=True):
    pass


class Dropped(Struct, array_like=True, tag=True):
    """The front no longer listens on this connection, and the worker should make another."""


ToNode = Welcome | Refused | Commands | Drained | Restart | Probe | Dropped
