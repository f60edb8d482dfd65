"""What the worker needs from an engine. It is provisional: a release may change it."""

from typing import Protocol

from msgspec import Struct

from engine_worker.text.codec import Codec
from shared.capabilities import Capabilities
from shared.prompts import Prompt
from shared.sampling import Sampling
from shared.wire import Load, Plan


class Sampled(Struct, gc=False):
    key: int
    token_ids: list[int]
    # Why the engine dropped the sequence by itself. That is an error for the client unless
    # these tokens also finish the job.
    ended: str | None = None


class Engine(Protocol):
    """Built from `EngineSettings`; the constructor raises `StartError` for a wrong setting.

    An engine may sample a sequence until it is aborted: the worker looks for stop tokens,
    stop strings and the end of the budget.
    """

    capabilities: Capabilities
    codec: Codec
    eos_token_ids: frozenset[int]

    def prepare(self, prompt: Prompt, sampling: Sampling) -> Plan:
        """Render and check a job, or raise `RequestError`. Only this runs on other threads."""

    def add(self, key: int, plan: Plan, delivered_ids: list[int]) -> None:
        """Take a sequence, which waits inside the engine while no slot is free.

        It continues after `delivered_ids`. An engine that cannot do so exactly must raise.
        """

    def abort(self, keys: list[int]) -> None:
        """Drop sequences. Some of them may have ended already."""

    def step(self) -> list[Sampled]:
        """Run the model once. An exception ends the worker."""

    def load(self) -> Load: ...

    def close(self) -> None: ...
