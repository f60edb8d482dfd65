"""One sequence to generate, with all that its client has been given so far."""

import hashlib
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum, auto
from functools import cached_property
from typing import TYPE_CHECKING

import msgspec

from gateway.scheduler.events import Accepted, Delta, Event, Failed, merge
from gateway.scheduler.prefixes import PrefixHash, hash_blocks, hash_prefixes
from gateway.scheduler.tenant import QueueContext, TenantUsage
from gateway.telemetry.metrics import JobStats
from gateway.telemetry.timeline import Timeline
from shared.control import JOB_BITS
from shared.errors import Failure
from shared.outputs import Output
from shared.priority import Priority
from shared.prompts import ChatPrompt, Passages, Prompt, TextPrompt, TokenPrompt
from shared.sampling import NEUTRAL, Sampling
from shared.wire import Ask, Command, Detokenize, Prepare, PreparedRequest, Run, TokenizerQuery

if TYPE_CHECKING:
    from gateway.scheduler.replica import Replica

CHARS_PER_TOKEN = 4

_ids = itertools.count()


def number_jobs_for(front: int) -> None:
    global _ids
    _ids = itertools.count(front << JOB_BITS)


class JobState(StrEnum):
    """`states.py` has the transitions."""

    NEW = auto()
    UNPREPARED = auto()  # no worker has its prompt yet
    FOLLOWING = auto()  # another job of its request has the same prompt prepared for both
    PREPARING = auto()  # a worker renders and tokenizes its prompt
    QUEUED = auto()
    HELD = auto()  # a replica is computing its prefix for another row of a batch
    RUNNING = auto()  # a worker has been told to run it, and may still be preparing it
    QUARANTINED = auto()  # suspected of crashing workers, it waits to run apart from others
    PAUSED = auto()  # its key has used up its time in slow grammars
    ENDED = auto()


@dataclass(slots=True, eq=False)
class RequestProgress:
    """What the jobs of one request share, so that one version of the weights answers all."""

    has_result: bool = False
    may_finish: bool = False  # before the update that is waiting
    tells_versions: bool = False  # its reply says which weights made each token, so it may span two


@dataclass(eq=False)
class PromptSource:
    """What a client asked for. A question to the tokenizer is a job too, which never runs."""

    queue_context: QueueContext
    content: Prompt | TokenizerQuery
    sampling: Sampling = NEUTRAL
    prepare_only: bool = False
    progress: RequestProgress = field(default_factory=RequestProgress)
    unfinished_jobs: int = 0
    longest_answer: int = 0
    is_later_turn: bool = False  # of a conversation

    def __post_init__(self) -> None:
        self.guessed_tokens = guess_tokens(self.content)

    @cached_property
    def prefix_hashes(self) -> list[PrefixHash]:
        assert not isinstance(self.content, TokenizerQuery)
        return hash_prefixes(self.content, self.sampling)

    @property
    def session(self) -> int | None:
        """Its client's name for the conversation, apart from those of other keys."""
        named = self.queue_context.session_hash
        return None if named is None else hash((self.sampling.cache_salt, named))

    @cached_property
    def fingerprint(self) -> bytes:
        """The same for a retry, which may well have drawn a new seed."""
        seed = None if self.sampling.seed is None else 0
        asked = (self.content, msgspec.structs.replace(self.sampling, seed=seed))
        return hashlib.sha256(msgspec.msgpack.encode(asked)).digest()


@dataclass(slots=True, eq=False)
class Job:
    source: PromptSource
    emit: Callable[[Event], None]
    index: int = 0
    streamed: bool = False  # if not, all output comes as one delta at the end
    id: int = field(default_factory=lambda: next(_ids))
    is_read_by_step: bool = False  # its reader shows the text after each token
    prepared: PreparedRequest | None = None
    delivered_ids: list[int] = field(default_factory=list)
    cached_tokens: int = 0  # as the first of those found the prompt
    attempt: int = 0
    _resumed_at: int = 0
    weights_epoch: str | None = None
    # Until it is prepared: the jobs that share its prompt, and output that overtook the result.
    followers: list["Job"] = field(default_factory=list)
    early_outputs: list[tuple[Output, int]] = field(default_factory=list)
    _unsent: list[Output] = field(default_factory=list)
    # The scheduler sets these.
    state: JobState = JobState.NEW
    replica: "Replica | None" = None  # while it runs
    priority: Priority = Priority.INTERACTIVE
    tenant_usage: TenantUsage = field(init=False)
    uncomputed_tokens: int = 0
    stats: JobStats = field(init=False)
    timeline: Timeline | None = None
    previous_turn: int | None = None  # the job whose room in a KV cache is kept for this one
    _blocks: list[int] | None = None

    @property
    def prompt_length(self) -> int:
        return len(self.prepared.prompt_ids) if self.prepared else 0

    @property
    def expected_prompt_tokens(self) -> int:
        return len(self.prepared.prompt_ids) if self.prepared else self.source.guessed_tokens

    @property
    def blocks(self) -> list[int]:
        if self._blocks is None and self.prepared:
            self._blocks = hash_blocks(self.prepared.prompt_ids, self.prepared.sampling)
        return self._blocks or []

    @property
    def new_tokens(self) -> int:
        """In this attempt."""
        return len(self.delivered_ids) - self._resumed_at

    @property
    def is_bound_to_weights(self) -> bool:
        """A client that has seen part of an answer must get the rest from the same model."""
        return self.streamed and bool(self.delivered_ids)

    def abort(self) -> None:
        """Tell its worker to drop it, if one runs it."""
        if self.replica:
            self.replica.abort(self)

    def begin_attempt(self, weights_epoch: str) -> None:
        if self._unsent and weights_epoch != self.weights_epoch:
            del self.delivered_ids[-sum(len(output.token_ids) for output in self._unsent) :]
            self._unsent, self.stats.generated_tokens = [], len(self.delivered_ids)
        self.weights_epoch = weights_epoch
        self.attempt += 1
        self._resumed_at = len(self.delivered_ids)
        self.early_outputs.clear()
        if self.timeline:
            self.timeline.on_start(self.attempt)

    def command(self, run: bool) -> Command:
        content, request_id = self.source.content, self.source.queue_context.request_id
        if self.prepared:
            return Run(
                self.id, self.attempt, self.prepared, self.delivered_ids, self.priority, request_id
            )
        if isinstance(content, TokenizerQuery):
            return Ask(self.id, content, request_id)
        attempt = self.attempt if run else None
        return Prepare(self.id, content, self.source.sampling, attempt, self.priority, request_id)

    def accept(self, prepared: PreparedRequest) -> None:
        self.prepared = prepared
        self.stats.prompt_tokens = len(prepared.prompt_ids)
        self.emit(Accepted(self.index, prepared))

    def record(self, output: Output) -> None:
        if not self.delivered_ids:
            self.cached_tokens = output.cached_tokens
        self.delivered_ids += output.token_ids
        if self.timeline:
            if output.finish or output.failure:
                self.end_timeline(output.finish.reason if output.finish else "error")
            else:
                self.timeline.on_tokens()
        if self.streamed:
            self.emit(Delta(self.index, output))
        else:
            self._unsent.append(output)
            if output.finish:
                self.emit(Delta(self.index, merge(self._unsent)))
                self._unsent = []
        if output.failure:
            self.fail(output.failure)

    def end_timeline(self, outcome: str) -> None:
        if self.timeline:
            self.timeline.on_end(outcome, self.prompt_length, len(self.delivered_ids))
            self.timeline = None

    def fail(self, failure: Failure) -> None:
        self.emit(Failed(failure, self.index))


def guess_tokens(content: Prompt | TokenizerQuery) -> int:
    """Stands in for the real count until the prompt is prepared, or a burst would pass unseen."""
    match content:
        case ChatPrompt():
            return content.size // CHARS_PER_TOKEN
        case TextPrompt():
            return len(content.text) // CHARS_PER_TOKEN
        case Passages():
            return sum(map(len, content.texts)) // CHARS_PER_TOKEN
        case TokenPrompt() | Detokenize():
            return len(content.ids)
    return guess_tokens(content.prompt)
