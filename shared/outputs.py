"""What a job produces."""

from typing import Literal

from msgspec import Struct

from shared.errors import Failure

IMPOSSIBLE = -9999.0  # OpenAI's stand-in for a logprob of minus infinity


class Finish(Struct, array_like=True, frozen=True):
    reason: Literal["stop", "length", "tool_calls", "abort", "repetition"]
    stop_reason: str | int | None = None  # the caller's stop string or stop token


class Candidate(Struct, array_like=True, gc=False):
    token: int
    piece: bytes  # it may be part of a character
    special: bool
    logprob: float | None  # None for a prompt's first token, and always finite
    rank: int


class Position(Struct, array_like=True, gc=False):
    """The logprobs at one place in a sequence."""

    chosen: Candidate
    top: list[Candidate]
    text_length: int  # the characters that the chosen token adds to the text


class CallDelta(Struct, array_like=True):
    """More of a tool call. Its first delta has the id and the whole name, and no other does."""

    index: int
    arguments: str
    id: str | None = None
    name: str | None = None


class Output(Struct, array_like=True, omit_defaults=True, gc=False):
    job: int
    attempt: int
    token_ids: list[int]
    text: str
    finish: Finish | None = None
    cached_tokens: int = 0  # this and `prompt_logprobs` come with a job's first token
    failure: Failure | None = None
    reasoning: str = ""
    calls: list[CallDelta] | None = None
    logprobs: list[Position] | None = None
    prompt_logprobs: list[Position] | None = None
    # The job is the front's to send again. It lost its slot, or else ends in tokens that the worker
    # wrote for the model.
    is_preempted: bool = False
    vector: bytes | None = None  # all that a pooling job gives: little-endian float32
    reasoning_tokens: int = 0  # with `reasoning`: how many tokens the answer had by its end
    slow_grammar_seconds: float = 0  # for which its grammar held up the step, beyond the usual
    # From the front, for a trainer: versions of the weights, each with its number of these tokens.
    versions: list[tuple[str, int]] | None = None
