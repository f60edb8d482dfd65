"""The messages by which the front has a worker take new weights from a trainer."""

from msgspec import Struct


class Join(Struct, array_like=True, tag=True):
    """Rank 0 listens at the address, and the trainer is the last rank."""

    host: str
    port: int
    first_rank: int  # of this worker's
    world_size: int
    timeout: float


class Receive(Struct, array_like=True, tag=True):
    """Take the trainer's broadcast, and keep it aside."""

    dtype: str
    shape: list[int]


class LoadTensor(Struct, array_like=True, tag=True):
    """Put what was received into the model. It comes only when every worker has the tensor."""

    name: str


class Leave(Struct, array_like=True, tag=True):
    pass


class ResetCache(Struct, array_like=True, tag=True):
    pass


RankCommand = Join | Receive | LoadTensor | Leave
SyncCommand = RankCommand | ResetCache


class Sync(Struct, array_like=True, tag=True):
    """The front sends the next only after the `Synced` for this one."""

    command: SyncCommand


class Synced(Struct, array_like=True, tag=True):
    session: int
    trouble: str | None
