"""What is stored about files and batches. A change here is a change of the stored format."""

import secrets
import time
from enum import StrEnum
from typing import NamedTuple

from msgspec import Struct, field

KEPT_SECONDS = 30 * 86_400


def new_id(prefix: str) -> str:
    """Ids sort by age, so that a page's cursor still works after its object is deleted."""
    return f"{prefix}{time.time_ns():016x}{secrets.token_hex(8)}"


def now() -> int:
    return int(time.time())


class File(Struct, frozen=True):
    id: str
    owner: str
    name: str
    purpose: str
    created_at: int
    expires_at: int | None  # None while its batch still adds to it
    bytes: int
    rows: int


class Status(StrEnum):
    VALIDATING = "validating"
    IN_PROGRESS = "in_progress"
    FINALIZING = "finalizing"
    CANCELLING = "cancelling"
    COMPLETED = "completed"
    CANCELLED = "cancelled"
    EXPIRED = "expired"
    FAILED = "failed"


NEXT = {
    Status.VALIDATING: {Status.IN_PROGRESS, Status.FINALIZING, Status.CANCELLING, Status.FAILED},
    Status.IN_PROGRESS: {Status.FINALIZING, Status.CANCELLING, Status.FAILED},
    Status.FINALIZING: {Status.COMPLETED, Status.EXPIRED, Status.FAILED},
    Status.CANCELLING: {Status.CANCELLED, Status.FAILED},
}


class Place(Struct, frozen=True, array_like=True, gc=False):
    """Where a line of the input begins."""

    line: int = 1
    offset: int = 0


class Problem(Struct, frozen=True):
    code: str
    message: str
    param: str | None = None
    line: int | None = None


class Written(Struct, frozen=True):
    """The part of a result file that counts. Bytes past it are left over from a crash."""

    file_id: str = field(default_factory=lambda: new_id("file-"))
    bytes: int = 0
    rows: int = 0


class Progress(Struct, frozen=True):
    """Each row before `unread` has one line in a result file, unless it is `unanswered`."""

    unread: Place = Place()  # in the batch's order file if it has one, and otherwise in its input
    unanswered: list[Place] = []
    output: Written = field(default_factory=Written)
    errors: Written = field(default_factory=Written)
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    reasoning_tokens: int = 0


class Batch(Struct, frozen=True, kw_only=True):
    id: str
    owner: str
    input_file_id: str
    endpoint: str
    completion_window: str
    metadata: dict[str, str] | None
    created_at: int
    expires_at: int
    results_kept_seconds: int
    total: int = 0
    # Only a server that has all of these may run it. Until validation, they are all that the
    # owner could use.
    models: list[str]
    default_model: str  # the first choice for rows that name none, also after a restart
    status: Status = Status.VALIDATING
    times: dict[Status, int] = {}  # when it reached each later status
    ran_out_of_time: bool = False
    problems: list[Problem] = []
    progress: Progress = field(default_factory=Progress)
    order_bytes: int = 0  # with none, its rows run in the order of the input

    @property
    def order_file_id(self) -> str:
        return f"file-order-{self.id}"

    @property
    def has_ended(self) -> bool:
        return self.status not in NEXT

    @property
    def is_stopping(self) -> bool:
        return self.status not in (Status.VALIDATING, Status.IN_PROGRESS)

    @property
    def request_counts(self) -> dict[str, int]:
        output, errors = self.progress.output, self.progress.errors
        return {"total": self.total, "completed": output.rows, "failed": errors.rows}

    @property
    def rows_left(self) -> int:
        return self.total - self.progress.output.rows - self.progress.errors.rows


# One that has been released is never edited.
MIGRATIONS = [
    """
    CREATE TABLE files (
        id TEXT PRIMARY KEY,
        owner TEXT NOT NULL,
        name TEXT NOT NULL,
        purpose TEXT NOT NULL,
        created_at INTEGER NOT NULL,
        expires_at INTEGER,
        bytes INTEGER NOT NULL,
        rows INTEGER NOT NULL
    );
    CREATE INDEX files_by_owner ON files (owner, id);
    CREATE INDEX files_by_expiry ON files (expires_at);
    CREATE TABLE batches (
        id TEXT PRIMARY KEY,
        owner TEXT NOT NULL,
        input_file_id TEXT NOT NULL,
        kept_until INTEGER,
        record TEXT NOT NULL
    );
    CREATE INDEX batches_by_owner ON batches (owner, id);
    CREATE INDEX batches_by_end ON batches (kept_until, input_file_id);
    """,
    # No table changes, but a reader of format 1 would take `unread` for a place in the input.
    "SELECT 'batches may have an order file'",
]


class ResultCommit(NamedTuple):
    """Lines for the ends of the two result files, and the progress that counts them."""

    output: bytes
    errors: bytes
    progress: Progress
