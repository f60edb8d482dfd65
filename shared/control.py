"""What a supervisor and its workers tell each other, on the socket that each worker inherits.

A supervisor outlasts upgrades of the fronts and workers that it starts. So it never reads the
messages of `shared/wire.py`, and those that it does read may gain only fields with defaults, unless
`CONTROL_VERSION` changes. That also holds for its messages to fronts and to other machines.
"""

from typing import Any

from msgspec import Struct

CONTROL_VERSION = 2

# A job's id begins with the number of its front, so jobs of two fronts can share a worker.
JOB_BITS = 40

# Their imports take seconds, and their models may come from the hub.
BUILT_IN_ENGINES = ("auto", "vllm", "portable")


class Imports(Struct, frozen=True):
    """The first message to a worker."""

    engine: str | None  # that a spare imports while it waits for its settings
    logs_json: bool  # for the supervisor to read


class WorkerSettings(Struct, frozen=True):
    """The second."""

    worker: int
    protocol: int  # the version of `shared/wire.py` that its fronts speak
    engine: dict[str, Any]  # `EngineSettings`, of that version
    log_level: str
    stall_timeout: float
    folder: str = ""  # for its own files, which go when it does
    only_downloads: bool = False  # and then ends
    weights_folder: str = ""  # for the copies of updates, which all workers of a machine share

    @property
    def heartbeat_seconds(self) -> float:
        return min(1, self.stall_timeout / 10)


class OpenSession(Struct, array_like=True, tag=True):
    """A session is one front's use of one worker, through two sockets in a folder of its own."""

    session: int
    front: int
    folder: str


class CloseSession(Struct, array_like=True, tag=True):
    """The session's jobs are dropped."""

    session: int


ToWorker = OpenSession | CloseSession


class Loaded(Struct, tag=True):
    revision: str
    on_accelerator: bool


class Progress(Struct, tag=True):
    """Of its start, for people."""

    text: str


class StartFailed(Struct, tag=True):
    reason: str


class Heartbeat(Struct, tag=True):
    """Comes at a steady rate from a worker that is not frozen."""

    stuck_seconds: float  # for how long one of its threads has had work and made no progress


class FinishedAJob(Struct, tag=True):
    """Sent once. It shows that the engine works."""


FromWorker = Progress | Loaded | StartFailed | Heartbeat | FinishedAJob


def command_address(folder: str) -> str:
    return f"ipc://{folder}/commands"


def report_address(folder: str) -> str:
    return f"ipc://{folder}/reports"
