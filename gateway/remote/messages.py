"""What a front and `headrace worker` tell each other, beside the engines' own messages.

An engine is known by its term, a number that it gets anew each time that it is offered. So what it
reports about jobs from before a break is known to be late.
"""

from msgspec import Struct

from gateway.queue.blame import Death
from shared.capabilities import Capabilities
from shared.settings import EngineSettings
from shared.wire import Command, Prepared, Step

MAX_MESSAGE_BYTES = 2**30


# From a worker to the front.


class Knock(Struct, array_like=True, tag=True):
    """This and `Refused` must never change, as all versions use them to tell that they differ."""

    protocol: int
    model: str
    host: str
    replicas: int
    instance: str  # the same for as long as its process lives


class Offer(Struct, array_like=True, tag=True):
    term: int
    capabilities: Capabilities
    weights_epoch: str


class Withdrawal(Struct, array_like=True, tag=True):
    term: int
    death: Death | None


class SeatState(Struct, array_like=True):
    state: str
    restarts: int
    deaths: int
    term: int | None


class Roster(Struct, array_like=True, tag=True):
    """Sent when it changes."""

    places: list[SeatState]
    unresponsive: list[int]
    retiring: list[int]


class Restarted(Struct, array_like=True, tag=True):
    trouble: str | None


class GivingUp(Struct, array_like=True, tag=True):
    reason: str


class Probe(Struct, array_like=True, tag=True):
    """The front sends it to a silent worker, which sends it back."""


Upward = Knock | Offer | Withdrawal | Roster | Restarted | GivingUp | Probe | Step | Prepared


# From the front to a worker.


class Welcome(Struct, array_like=True, tag=True):
    engine: EngineSettings
    stall_timeout: float
    first_worker: int = 0  # the id of its first engine, far from those of any other machine


class Refused(Struct, array_like=True, tag=True):
    reason: str


class Orders(Struct, array_like=True, tag=True):
    term: int
    commands: list[Command]


class Emptied(Struct, array_like=True, tag=True):
    """A retiring engine has finished its jobs."""

    term: int


class Restart(Struct, array_like=True, tag=True):
    pass


class Dropped(Struct, array_like=True, tag=True):
    """The front no longer listens on this connection, and the worker should make another."""


Downward = Welcome | Refused | Orders | Emptied | Restart | Probe | Dropped
