"""The events that a request gets from its jobs. `index` is the job's place in the request."""

import itertools

from msgspec import Struct

from shared.errors import Failure
from shared.outputs import CallDelta, Output
from shared.wire import PreparedRequest, TokenizerResult


class Accepted(Struct, gc=False):
    index: int
    prepared: PreparedRequest


class Delta(Struct, gc=False):
    """A job's last delta has `output.finish`."""

    index: int
    output: Output


class Answered(Struct, gc=False):
    """All that a question to the tokenizer hears, unless it fails."""

    answer: TokenizerResult


class Failed(Struct, gc=False):
    failure: Failure
    index: int | None = None  # none if the whole request has failed


Event = Accepted | Delta | Answered | Failed


def merge(outputs: list[Output]) -> Output:
    """Consecutive outputs of one job, as one."""
    first, last = outputs[0], outputs[-1]
    if first is last:
        return first
    merged = Output(last.job, last.attempt, [], "", last.finish, first.cached_tokens)
    ids, texts, is_plain = merged.token_ids, [], True
    for output in outputs:
        ids += output.token_ids
        texts.append(output.text)
        if output.logprobs or output.calls or output.reasoning or output.reasoning_tokens:
            is_plain = False
    merged.text, merged.prompt_logprobs = "".join(texts), first.prompt_logprobs
    if first.versions:
        merged.versions = join_versions([run for o in outputs for run in o.versions or ()])
    if not is_plain:
        merged.reasoning = "".join([output.reasoning for output in outputs])
        merged.reasoning_tokens = max([output.reasoning_tokens for output in outputs])
        merged.calls = [call for output in outputs for call in output.calls or ()] or None
        merged.logprobs = [place for output in outputs for place in output.logprobs or ()] or None
    return merged


def join_versions(runs: list[tuple[str, int]]) -> list[tuple[str, int]]:
    """One for each version."""
    alike = itertools.groupby(runs, lambda run: run[0])
    return [(version, sum(count for _, count in own)) for version, own in alike]


def join_calls(deltas: list[CallDelta]) -> list[CallDelta]:
    """One delta for each call."""
    by_index: dict[int, list[CallDelta]] = {}
    for delta in deltas:
        by_index.setdefault(delta.index, []).append(delta)
    return [
        CallDelta(index, "".join(part.arguments for part in parts), parts[0].id, parts[0].name)
        for index, parts in by_index.items()
    ]
