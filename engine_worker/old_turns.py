"""Makes a chat fit the context by leaving out its oldest turns."""

import bisect

from msgspec.structs import replace

from engine_worker.engines.protocol import Engine
from shared.errors import ErrorCode, RequestError
from shared.prompts import ChatPrompt, Prompt
from shared.sampling import Sampling
from shared.wire import Plan

# A chat that must be cut leaves up to this part of the context to its answer.
ANSWER_PART = 0.25


def prepare_to_fit(engine: Engine, prompt: Prompt, sampling: Sampling) -> Plan:
    try:
        return engine.prepare(prompt, sampling)
    except RequestError as error:
        is_too_long = error.failure.code == ErrorCode.CONTEXT_LENGTH_EXCEEDED
        if not (is_too_long and sampling.drops_old_turns and isinstance(prompt, ChatPrompt)):
            raise
    return engine.prepare(_without_old_turns(engine, prompt, sampling), sampling)


def _without_old_turns(engine: Engine, chat: ChatPrompt, sampling: Sampling) -> ChatPrompt:
    """The system message and the last turn stay. A turn begins with a message of the user's."""
    context, messages = engine.capabilities.max_model_len, chat.messages
    room = context - min(sampling.max_tokens or context, int(ANSWER_PART * context))
    system = messages[:1] if messages[0].role == "system" else []
    starts = [place for place, message in enumerate(messages) if message.role == "user"]

    def from_turn(start: int) -> ChatPrompt:
        return replace(chat, messages=system + messages[start:])

    def fits(start: int) -> bool:
        shorter = from_turn(start)
        is_hopeless = shorter.size > room * engine.codec.longest_token
        return not is_hopeless and len(engine.tokenize(shorter)) <= room

    first = bisect.bisect_left(starts, True, hi=max(0, len(starts) - 1), key=fits)
    return from_turn(starts[first]) if starts else chat
