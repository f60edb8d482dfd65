"""Gives an engine's scores their text, and makes them safe for JSON."""

from engine_worker.engines.protocol import Scores
from engine_worker.processing.text.detokenizer import Detokenizer
from engine_worker.processing.text.tokenizer import Tokenizer
from shared.outputs import IMPOSSIBLE, Candidate, Position
from shared.wire import PreparedRequest


def position(scores: Scores, count: int, text_length: int, tokenizer: Tokenizer) -> Position:
    # An engine may give the whole batch as many alternatives as its most curious request wants.
    ranks = [scores.rank, *range(1, count + 1)]
    chosen, *top = (
        _candidate(token, logprob if logprob > IMPOSSIBLE else IMPOSSIBLE, rank, tokenizer)
        for token, logprob, rank in zip(scores.token_ids, scores.logprobs, ranks, strict=False)
    )
    return Position(chosen, top, text_length)


def prompt_positions(
    prepared: PreparedRequest, scores: list[Scores], tokenizer: Tokenizer
) -> list[Position]:
    detokenizer = Detokenizer(tokenizer.decode_with_special, [])
    first_text, *texts = map(detokenizer.push, prepared.prompt_ids)
    if not prepared.echo.startswith(first_text):  # the tokenizer added a start token
        first_text = ""
    positions = [
        Position(_candidate(prepared.prompt_ids[0], None, 0, tokenizer), [], len(first_text))
    ]
    count = prepared.sampling.prompt_logprobs or 0
    for place_scores, text in zip(scores, texts, strict=True):
        positions.append(position(place_scores, count, len(text), tokenizer))
    positions[-1].text_length += len(detokenizer.flush())
    return positions


def _candidate(token: int, logprob: float | None, rank: int, tokenizer: Tokenizer) -> Candidate:
    return Candidate(token, tokenizer.piece(token), token in tokenizer.special_ids, logprob, rank)
