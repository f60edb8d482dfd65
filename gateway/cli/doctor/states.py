"""For each kind of state, a request that depends on it, and how to tell that it was lost.

In 16 bits, a prefill rounds otherwise than the decode steps that it replaces, so a resumed answer
may rightly differ. Each test therefore looks at something that rounding cannot move far.
"""

import contextlib
import json
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from gateway.cli.doctor.client import Body, CheckAnswer, DoctorClient
from gateway.cli.doctor.report import CheckError

TOKENS_RESCORED = 8
MIN_LOGPROB_TOLERANCE = 0.02
MIN_SEEDED_AGREEMENT = 0.6  # chance gives a quarter


@dataclass(frozen=True)
class ResumeCase:
    name: str
    body: Body
    # From the undisturbed answer, the resumed one and the seam, what was found.
    check: Callable[[CheckAnswer, CheckAnswer, int], Awaitable[str]]


async def states(client: DoctorClient, length: int) -> list[ResumeCase]:
    """Each answer has about `length` tokens."""
    prompt = await client.tokenize("Once upon a time")
    digits = [(await client.tokenize(digit, add_special_tokens=False))[-1] for digit in "1234"]
    story = {"prompt": prompt, "max_tokens": length, "ignore_eos": True}
    kinds = [
        _context(client, story),
        _seed(story, digits),
        _penalties(story, digits),
        _stop_string(story, digits[0]),
        _grammar(prompt, length),
    ]
    if client.engine.eos_token_ids:
        kinds.append(_min_tokens(prompt, length, digits[0], min(client.engine.eos_token_ids)))
    if "chat" in client.engine.tasks:
        kinds.append(_tool_call(client.chat("Take a note."), length))
    return kinds


def _context(client: DoctorClient, story: Body) -> ResumeCase:
    async def errors(answer: CheckAnswer, start: int, end: int) -> list[float]:
        rescored = await client.rescore(story["prompt"], answer.token_ids[:end])
        return [abs(a - b) for a, b in zip(answer.logprobs[start:], rescored[start:], strict=False)]

    async def check(undisturbed: CheckAnswer, resumed: CheckAnswer, seam: int) -> str:
        _require_length(resumed, story["max_tokens"])
        rounding = max(await errors(undisturbed, 0, 64))
        error = max(await errors(resumed, seam, seam + TOKENS_RESCORED))
        finding = f"Logprobs are off by up to {error:.3f}, and with no kill by {rounding:.3f}."
        if error > max(4 * rounding, MIN_LOGPROB_TOLERANCE):
            raise CheckError(
                f"The answer does not follow from the tokens before the kill. {finding}"
            )
        return finding

    # A seed would take the path of the other states.
    return ResumeCase("context", story | {"temperature": 1, "logprobs": 0}, check)


def _seed(story: Body, digits: list[int]) -> ResumeCase:
    async def check(undisturbed: CheckAnswer, resumed: CheckAnswer, seam: int) -> str:
        _require_length(resumed, story["max_tokens"])
        pairs = list(zip(undisturbed.token_ids[seam:], resumed.token_ids[seam:], strict=True))
        same = sum(a == b for a, b in pairs)
        finding = f"{same} of the next {len(pairs)} tokens are the same as with no kill."
        if same < MIN_SEEDED_AGREEMENT * len(pairs):
            raise CheckError(f"Only {finding}")
        return finding

    # Among few tokens at a high temperature, the draw decides, and the model has little say.
    return ResumeCase(
        "seed", story | {"temperature": 2, "seed": 1, "allowed_token_ids": digits}, check
    )


def _penalties(story: Body, digits: list[int]) -> ResumeCase:
    """The penalty wears a bias down over half the answer. Lost counts would bring the bias back."""
    length, favoured = story["max_tokens"], digits[0]
    bias = min(100, length)

    async def check(undisturbed: CheckAnswer, resumed: CheckAnswer, seam: int) -> str:
        expected, count = (answer.token_ids.count(favoured) for answer in (undisturbed, resumed))
        finding = f"A penalized token came {count} times, and with no kill {expected}."
        if abs(count - expected) > length / 16:
            raise CheckError(finding)
        return finding

    options = {"logit_bias": {favoured: bias}, "frequency_penalty": 2 * bias / length}
    return ResumeCase("penalties", story | options | {"allowed_token_ids": digits[:2]}, check)


def _stop_string(story: Body, digit: int) -> ResumeCase:
    length = story["max_tokens"]

    async def check(undisturbed: CheckAnswer, resumed: CheckAnswer, seam: int) -> str:
        _require_length(resumed, length)
        if resumed.text.strip() or resumed.finish_reason != "stop":
            raise CheckError(f"The stop string was missed, and it sent {resumed.text[:40]!r}.")
        return "The stop string ended the answer."

    options = {"allowed_token_ids": [digit], "stop": "1" * length, "max_tokens": 2 * length}
    return ResumeCase("stop string", story | options, check)


def _grammar(prompt: list[int], length: int) -> ResumeCase:
    pattern = f"=(1[a-z]){{{length // 2}}}"

    async def check(undisturbed: CheckAnswer, resumed: CheckAnswer, seam: int) -> str:
        if not re.fullmatch(pattern, resumed.text):
            raise CheckError(f"{resumed.text[: seam + 20]!r}... does not match {pattern}.")
        return "The answer matches its regex."

    body = {"prompt": prompt, "max_tokens": 2 * length, "structured_outputs": {"regex": pattern}}
    return ResumeCase("grammar", body, check)


def _min_tokens(prompt: list[int], length: int, digit: int, end: int) -> ResumeCase:
    async def check(undisturbed: CheckAnswer, resumed: CheckAnswer, seam: int) -> str:
        _require_length(resumed, length)
        return f"The answer has its {length} tokens."

    options = {
        "min_tokens": length - 1,
        "logit_bias": {end: 100},
        "allowed_token_ids": [digit, end],
    }
    return ResumeCase("min_tokens", {"prompt": prompt, "max_tokens": 2 * length, **options}, check)


def _tool_call(chat: Body, length: int) -> ResumeCase:
    pattern = f"^(1[a-z]){{{length // 2 - 8}}}$"

    async def check(undisturbed: CheckAnswer, resumed: CheckAnswer, seam: int) -> str:
        resumed.require_past_reasoning()
        with contextlib.suppress(ValueError, KeyError):
            [call] = resumed.calls
            if re.search(pattern, json.loads(call["arguments"])["text"]):
                return "The call matches its schema."
        raise CheckError(f"The calls do not match the tool's schema: {str(resumed.calls)[:120]}")

    parameters = {
        "type": "object",
        "properties": {"text": {"type": "string", "pattern": pattern}},
        "required": ["text"],
        "additionalProperties": False,
    }
    tool = {"type": "function", "function": {"name": "note", "parameters": parameters}}
    choice = {"type": "function", "function": {"name": "note"}}
    return ResumeCase("tool call", chat | {"tools": [tool], "tool_choice": choice}, check)


def _require_length(answer: CheckAnswer, length: int) -> None:
    if len(answer.token_ids) != length:
        raise CheckError(
            f"The answer has {len(answer.token_ids)} tokens, and should have {length}."
        )
