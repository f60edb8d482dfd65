"""Gives an engine's scores their text, and makes them safe for JSON."""

from engine_worker.engines.protocol import Scores
from engine_worker.text.codec import Codec
from engine_worker.text.detokenizer import Detokenizer
from shared.outputs import IMPOSSIBLE, Candidate, Position
from shared.wire import Plan


def position(scores: Scores, count: int, text_length: int, codec: Codec) -> Position:
    # An engine may give the whole batch as many alternatives as its most curious request wants.
    ranks = [scores.rank, *range(1, count + 1)]
    chosen, *top = (
        _candidate(token, logprob if logprob > IMPOSSIBLE else IMPOSSIBLE, rank, codec)
        for token, logprob, rank in zip(scores.token_ids, scores.logprobs, ranks, strict=False)
    )
    return Position(chosen, top, text_length)


def prompt_positions(plan: Plan, scores: list[Scores], codec: Codec) -> list[Position]:
    detokenizer = Detokenizer(codec.spell, [])
    first_text, *texts = map(detokenizer.push, plan.prompt_ids)
    if not plan.echo.startswith(first_text):  # the tokenizer added a start token
        first_text = ""
    positions = [Position(_candidate(plan.prompt_ids[0], None, 0, codec), [], len(first_text))]
    count = plan.sampling.prompt_logprobs or 0
    for place_scores, text in zip(scores, texts, strict=True):
        positions.append(position(place_scores, count, len(text), codec))
    positions[-1].text_length += len(detokenizer.flush())
    return positions


def _candidate(token: int, logprob: float | None, rank: int, codec: Codec) -> Candidate:
    return Candidate(token, codec.piece(token), token in codec.special_ids, logprob, rank)
