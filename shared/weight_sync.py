"""The messages of a weight update: to the receiver, which makes a copy, and to the workers."""

from typing import Literal

from msgspec import Struct


class WeightVersion(Struct, frozen=True):
    """The weights after an update."""

    id: str  # of their copy
    label: str  # for the trainer
    # From these, a machine that has no copy can make one.
    source: str = ""
    digest: str = ""


class TensorSpec(Struct, frozen=True, array_like=True):
    name: str
    dtype: str
    shape: list[int]


# From a front to the receiver. Each has a connection of its own, and `Received` answers it.


class Packing(Struct, frozen=True):
    """vLLM's way to broadcast many tensors at once."""

    buffer_bytes: int
    buffers: int


class Join(Struct, tag=True):
    """Rank 0 listens at the address."""

    transport: Literal["nccl", "gloo"]
    host: str
    port: int
    rank: int
    world_size: int
    timeout: float
    own_host: str  # at which the other ranks can reach this one
    has_barriers: bool = False  # after each broadcast
    packing: Packing | None = None


class Receive(Struct, tag=True):
    """Add the trainer's broadcasts to the draft."""

    tensors: list[TensorSpec]  # with none, those that the sender sent last
    sender: int
    latest: str  # the id of the copy that is in use
    is_first: bool  # of an update
    is_refused: bool = False  # they are received only because the trainer is sending them


class Describe(Struct, tag=True):
    pass


class Commit(Struct, tag=True):
    """Make a copy out of the draft, and what that lacks of the latest copy."""

    id: str
    latest: str


class Leave(Struct, tag=True):
    """The draft stays."""


ToReceiver = Join | Receive | Describe | Commit | Leave


class Received(Struct):
    trouble: str | None = None
    has_left: bool = False  # it is in no group
    names: list[str] = []  # that the draft has, for `Describe`


# From a front to a worker.


class CopyCheckpoint(Struct, array_like=True, tag=True):
    """Make a copy of the folder, and check it against the model."""

    id: str
    source: str
    latest: str


class LoadWeights(Struct, array_like=True, tag=True):
    version: WeightVersion
    replaces: bool  # if not, it is only for a worker that has had no update


class ResetCache(Struct, array_like=True, tag=True):
    pass


SyncCommand = CopyCheckpoint | LoadWeights | ResetCache


class Sync(Struct, array_like=True, tag=True):
    """The front sends the next only after the `Synced` for this one."""

    command: SyncCommand


class Synced(Struct, array_like=True, tag=True):
    session: int
    trouble: str | None = None
    weights: str = ""  # the id of the copy that the worker has loaded
    digest: str = ""  # for `CopyCheckpoint`
