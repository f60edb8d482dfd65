"""The three shapes in which logprobs are sent."""

from collections.abc import Callable
from typing import Any

from shared.outputs import Candidate, Position

Namer = Callable[[Candidate], str]


def token_text(candidate: Candidate) -> str:
    """Part of a character is written as OpenAI does, so that no two tokens share a name."""
    try:
        return candidate.piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in candidate.piece)


def token_id(candidate: Candidate) -> str:
    return f"token_id:{candidate.token}"


def for_chat(positions: list[Position], name: Namer) -> dict[str, Any]:
    def entry(candidate: Candidate) -> dict[str, Any]:
        return {"token": name(candidate), "logprob": candidate.logprob, "bytes": [*candidate.piece]}

    return {
        "content": [entry(p.chosen) | {"top_logprobs": [*map(entry, p.top)]} for p in positions]
    }


def for_completion(
    positions: list[Position], count: int, offset: int, name: Namer
) -> dict[str, Any]:
    offsets = []
    for place in positions:
        offsets.append(offset)
        offset += place.text_length
    return {
        "tokens": [name(place.chosen) for place in positions],
        "token_logprobs": [place.chosen.logprob for place in positions],
        "top_logprobs": [
            None
            if place.chosen.logprob is None
            else {
                name(candidate): candidate.logprob
                for candidate in (*place.top[:count], place.chosen)
            }
            for place in positions
        ],
        "text_offset": offsets,
    }


def for_prompt(positions: list[Position], count: int) -> list[dict[int, Any] | None]:
    return [
        None
        if place.chosen.logprob is None
        else {
            c.token: {"logprob": c.logprob, "rank": c.rank, "decoded_token": token_text(c)}
            for c in (place.chosen, *place.top[:count])
        }
        for place in positions
    ]
