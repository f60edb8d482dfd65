"""What a supervisor and its fronts tell each other. `CONTROL_VERSION` covers these."""

from typing import Any

from msgspec import Struct

from gateway.scheduler.residency import Demand
from gateway.workers.status import PoolStatus, SessionUse, WorkerSpec

# From the supervisor to a front.


class Databases(Struct, frozen=True):
    usage: str
    records: str = ":memory:"
    has_records_on_disk: bool = False
    keys: str | None = None  # the state folder
    models: str | None = None  # the folder for those that were added, and for adapters


class Launch(Struct, tag=True):
    """The first message."""

    control_version: int
    number: int
    is_first: bool
    arguments: list[str]  # of `headrace serve`
    files: dict[str, str]  # the texts to take in place of what is now on disk, by path
    databases: Databases
    is_replay: bool  # of the config that has served, after a crash or a failed reload
    edit: bytes = b""  # from `Reload`


class Pools(Struct, tag=True):
    by_model: dict[str, PoolStatus]


class Incoming(Struct, tag=True):
    """The models that a reload is adding."""

    progress: dict[str, str]


class Predecessors(Struct, tag=True):
    """What the fronts before this one hold."""

    draining: list[int] = []  # their numbers
    gauges: dict[str, int] = {}  # of those
    dropped_lines: int = 0  # of the supervisor's log


class Counted(Struct, tag=True):
    """What an earlier front has just added to its counters."""

    increments: dict[str, int | float]


class Activate(Struct, tag=True):
    """Begin to accept connections."""

    state: bytes  # the last front's
    address: str  # of the socket on which to take the requests that draining fronts forward
    counters: dict[str, int | float]  # of all fronts so far


class Release(Struct, tag=True):
    """Cease to accept connections, and finish the requests that have begun."""


class Successor(Struct, tag=True):
    address: str


class Stop(Struct, tag=True):
    is_urgent: bool


class Reloaded(Struct, tag=True):
    id: int = 0
    changes: dict[str, Any] = {}
    trouble: str | None = None
    address: str = ""


class Notice(Struct, tag=True):
    """From a front to all those before it. The supervisor only passes it on."""

    topic: str
    subject: str


ToFront = (
    Pools
    | Incoming
    | Predecessors
    | Counted
    | Activate
    | Release
    | Successor
    | Stop
    | Reloaded
    | Notice
)


# From a front to the supervisor.


class PoolSpec(Struct, frozen=True):
    names: list[str]
    worker: WorkerSpec
    replicas: int  # on this machine
    gpus: list[str]
    memory_share: float = 0  # that a replica takes of each of its GPUs
    idle_timeout: float | None = None
    max_loaded: int | None = None  # of the server's models
    is_pinned: bool = False  # it is never unloaded


class Wanted(Struct, tag=True):
    """The front has read its config, and is ready to serve."""

    pools: list[PoolSpec]
    files: dict[str, str]  # that the config came from
    settings: dict[str, str]  # a hash of each, by name
    keys: dict[str, str]  # likewise
    environment_keys: list[str]
    secret_variables: frozenset[str]
    log_level: str
    logs_prompts: bool
    stall_timeout: float
    is_open: bool  # it needs no key


class CannotStart(Struct, tag=True):
    reason: str


class Uses(Struct, tag=True):
    """Sent when it changes."""

    sessions: dict[int, SessionUse]
    models: list[str]  # whose workers it still needs
    demands: dict[str, Demand] = {}  # by model


class FrontStatus(Struct, tag=True):
    """Its heartbeat. The supervisor adds up the numbers, and keeps the state for the next front."""

    is_active: bool = False
    increments: dict[str, int | float] = {}  # of its counters, since its last heartbeat
    gauges: dict[str, int] = {}
    state: bytes = b""


class Reload(Struct, tag=True):
    id: int = 0
    restarts: list[str] | None = []  # the models whose workers to replace after it; none is all
    edit: bytes = b""  # a change for the next front to make to the config, in place of reading it


class SetLoaded(Struct, tag=True):
    """`Reloaded` answers it."""

    model: str
    is_loaded: bool
    id: int = 0


class RestartReceiver(Struct, tag=True):
    """On the devices of the model's first replica. `Reloaded` answers it, with the `address`."""

    model: str
    id: int = 0


class EndPredecessors(Struct, tag=True):
    """The draining fronts' answers may wait no longer."""


FromFront = (
    Wanted
    | CannotStart
    | Uses
    | FrontStatus
    | Reload
    | SetLoaded
    | RestartReceiver
    | Notice
    | EndPredecessors
)
