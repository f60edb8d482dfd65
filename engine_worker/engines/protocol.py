"""What the worker needs from an engine. It is provisional: a release may change it."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from engine_worker.processing.parsing.parser import Parser
from engine_worker.processing.text.tokenizer import Tokenizer
from engine_worker.processing.thinking import ReasoningFormat
from shared.capabilities import Capabilities
from shared.priority import Priority
from shared.prompts import Prompt
from shared.sampling import Sampling
from shared.wire import Drafts, PreparedRequest

if TYPE_CHECKING:
    from engine_worker.weights.checkpoint import Checkpoint


class Scores(NamedTuple):
    """The model's own logprobs at one place: the chosen token, then the likeliest in order."""

    token_ids: list[int]
    logprobs: list[float]
    rank: int  # the chosen token's


class Sampled(Struct, gc=False):
    seq_id: int
    token_ids: list[int]
    # Why the engine dropped the sequence by itself. That is an error for the client unless
    # these tokens also finish the job.
    ended: str | None = None
    cached_tokens: int = 0
    scores: list[Scores] | None = None
    prompt_scores: list[Scores] | None = None  # once, for every prompt token but the first
    # A pooling job's only result. An embedding is whole, and not yet normalized.
    vector: NDArray[np.float32] | None = None
    slow_grammar_seconds: float = 0  # from the sequence's `GrammarClock`


class TokenBudget(NamedTuple):
    """What bulk sequences may have of a step. They get nothing while another is in prefill."""

    tokens: int  # of prefill and decode together
    may_start: bool  # whether those that hold no memory yet may take some


class Memory(NamedTuple):
    kv_usage: float  # from 0 to 1
    is_short: bool = False  # a sequence that is not bulk waits for memory


class Engine(Protocol):
    """Built from `EngineSettings`; the constructor raises `StartError` for a wrong setting.

    An engine is also its own `Core`, unless it is a `SplitEngine`.
    """

    capabilities: Capabilities
    tokenizer: Tokenizer

    # These run on the intake's threads, during steps. They refuse with `RequestError`.

    def tokenize(self, prompt: Prompt) -> list[int]: ...

    def prepare(self, prompt: Prompt, sampling: Sampling) -> PreparedRequest: ...

    def parser(self, prepared: PreparedRequest) -> Parser | None:
        """Finds reasoning, and the calls that a model makes of its own accord."""

    def stage(self, seq_id: int, prepared: PreparedRequest, delivered_ids: list[int]) -> Any:
        """Do the slow part of starting a sequence, and return what `add` needs.

        It continues after `delivered_ids`. An engine that cannot do so exactly must raise.
        """

    def close(self) -> None: ...


class Core(Protocol):
    """The model and its memory. One thread makes all calls.

    It may sample a sequence until that is aborted: the worker looks for stop tokens, stop strings
    and the end of the budget.
    """

    def add(self, staged: Any, priority: Priority) -> None:
        """Take a sequence. There are never more than `max_num_seqs`."""

    def abort(self, seq_ids: list[int]) -> None:
        """Drop sequences. Some of them may have ended already."""

    def step(self, budget: TokenBudget | None) -> list[Sampled]:
        """Run the model once. An exception ends the worker."""

    def memory(self) -> Memory: ...


class SpeculativeCore(Core, Protocol):
    """That of an engine that declares `is_speculative`."""

    def drafts(self) -> Drafts: ...


class SeparateCore(Core, Protocol):
    """Built from `EngineSettings`, in a process of its own. What it takes and gives is pickled."""

    max_num_seqs: int
    is_speculative: bool

    def close(self) -> None: ...


class SplitEngine(Engine, Protocol):
    """Its constructor also gets the `CoreProcess` in which its core has begun to load."""

    core_class: ClassVar[type[SeparateCore]]
    core_process: Any


class ReasoningEngine(Engine, Protocol):
    """One whose models may reason in other than `<think>` tags."""

    def reasoning_format(self, prepared: PreparedRequest) -> ReasoningFormat | None:
        """For a thinking budget. None if this answer cannot have reasoning."""


class AdaptableEngine(Engine, Protocol):
    """One that declares `max_loras`. These run on the loop's thread."""

    def load_adapter(self, key: str, folder: Path) -> None:
        """For sequences with that `adapter_key`. If it raises, the engine is as it was."""

    def drop_adapter(self, key: str) -> None:
        """No sequence has it. Its folder stays until this returns."""


class TrainableEngine(Engine, Protocol):
    """One that declares `trainable`. These run on the loop's thread."""

    checkpoint: "Checkpoint"

    def load_weights(self, copy: Path | None) -> None:
        """What `checkpoint.read` makes of it. No sequence runs meanwhile."""

    def reset_cache(self) -> bool:
        """Forget all that was computed with the weights. It must succeed when no sequence runs."""
