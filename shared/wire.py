"""Every message between the front and a worker. They travel as msgpack.

Structs are array-like, so a new field goes last and has a default.
"""

from typing import Literal

from msgspec import Struct

from shared.capabilities import Capabilities
from shared.errors import Failure
from shared.prompts import Prompt
from shared.sampling import Sampling

PROTOCOL_VERSION = 1


class Plan(Struct, array_like=True, frozen=True):
    """A prepared job: all that any worker needs to run it, or to take it over."""

    prompt_ids: list[int]
    sampling: Sampling
    max_tokens: int


# From the front to a worker.


class Prepare(Struct, array_like=True, tag=True):
    """Render and check a prompt. With `run`, also start it, as the job's first attempt."""

    job: int
    prompt: Prompt
    sampling: Sampling
    run: bool


class Run(Struct, array_like=True, tag=True):
    """Start a prepared job, or continue it after the tokens that its client already has."""

    job: int
    attempt: int
    plan: Plan
    delivered_ids: list[int] = []


class Abort(Struct, array_like=True, tag=True):
    job: int


Command = Prepare | Run | Abort

FIRST_ATTEMPT = 1


# From a worker to the front.


class Hello(Struct, array_like=True, tag=True):
    worker: int
    protocol: int
    capabilities: Capabilities
    weights_epoch: int = 0  # a job never continues under other weights than it began with


class StartFailed(Struct, array_like=True, tag=True):
    worker: int
    reason: str


class Verdict(Struct, array_like=True):
    job: int
    plan: Plan | None = None
    refusal: Failure | None = None


class Prepared(Struct, array_like=True, tag=True):
    worker: int
    verdicts: list[Verdict]


class Finish(Struct, array_like=True, frozen=True):
    reason: Literal["stop", "length"]
    stop_reason: str | int | None = None  # the caller's stop string or stop token


class Output(Struct, array_like=True, omit_defaults=True, gc=False):
    job: int
    attempt: int
    token_ids: list[int]
    text: str
    finish: Finish | None = None
    failure: Failure | None = None


class Load(Struct, array_like=True, frozen=True):
    free_slots: int
    kv_usage: float  # from 0 to 1


class Step(Struct, array_like=True, tag=True):
    """One engine step, for all of the worker's jobs."""

    worker: int
    outputs: list[Output]
    load: Load


Report = Hello | StartFailed | Prepared | Step
