"""What the supervisors of `headrace serve` and `headrace worker` tell each other over the link."""

from msgspec import Struct

from gateway.scheduler.crashes import Death
from gateway.workers.status import ReplicaStatus, SessionUse, WorkerSpec

MAX_MESSAGE_BYTES = 2**30


class Tunnelled(Struct, array_like=True, tag=True):
    """A message between a front and a worker, which neither supervisor reads."""

    session: int
    data: bytes


class Probe(Struct, array_like=True, tag=True):
    """The server sends it to a silent node, which sends it back."""


# From a node to the server.


class Register(Struct, array_like=True, tag="Knock"):
    """This and `Refused` never change, nor their tags: by them, versions see that they differ."""

    protocol: int
    model: str
    host: str
    replicas: int
    instance: str  # the same for as long as its process lives


class NodeStatus(Struct, array_like=True, tag=True):
    """Sent when it changes."""

    replicas: list[ReplicaStatus]
    deaths: dict[int, Death]  # of the latest workers that died


class Restarted(Struct, array_like=True, tag=True):
    trouble: str | None


class GivingUp(Struct, array_like=True, tag=True):
    reason: str


ToFront = Register | NodeStatus | Restarted | GivingUp | Probe | Tunnelled


# From the server to a node.


class Welcome(Struct, array_like=True, tag=True):
    spec: WorkerSpec
    first_worker: int  # the id of its first engine, far from those of any other machine


class Refused(Struct, array_like=True, tag=True):
    reason: str


class OpenTunnel(Struct, array_like=True, tag=True):
    session: int
    front: int
    worker: int


class Use(Struct, array_like=True, tag=True):
    session: int
    use: SessionUse


class CloseTunnel(Struct, array_like=True, tag=True):
    session: int


class Restart(Struct, array_like=True, tag=True):
    pass


class Dropped(Struct, array_like=True, tag=True):
    """The server no longer listens on this connection, and the node should make another."""


ToNode = Welcome | Refused | OpenTunnel | Use | CloseTunnel | Tunnelled | Restart | Probe | Dropped
