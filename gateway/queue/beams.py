"""The rules of beam search for one prompt. They are those of transformers' `generate`."""

import codecs
from dataclasses import dataclass

from shared.outputs import Candidate, Finish, Output, Position
from shared.sampling import Sampling


@dataclass(frozen=True, slots=True)
class Beam:
    positions: tuple[Position, ...] = ()
    logprob: float = 0.0
    text: str = ""
    partial: bytes = b""  # the start of a character
    finish: Finish | None = None

    @property
    def token_ids(self) -> list[int]:
        return [place.chosen.token for place in self.positions]

    def output(self) -> Output:
        return Output(0, 0, self.token_ids, self.text, self.finish, logprobs=list(self.positions))


class Beams:
    def __init__(
        self,
        width: int,
        length_penalty: float,
        sampling: Sampling,
        max_tokens: int,
        eos_token_ids: frozenset[int],
    ) -> None:
        self.running = [Beam()]
        self.finished: list[Beam] = []  # the best first
        self._width = width
        self._length_penalty = length_penalty
        self._sampling = sampling
        self._max_tokens = max_tokens
        self._ends = {token: Finish("stop", token) for token in sampling.stop_token_ids}
        if not sampling.ignore_eos:
            self._ends |= dict.fromkeys(eos_token_ids, Finish("stop"))

    def advance(self, next_tokens: list[list[Candidate]]) -> None:
        """`next_tokens` has the likeliest tokens after each running beam."""
        options = [
            (beam.logprob + (candidate.logprob or 0), beam, candidate, top)
            for beam, top in zip(self.running, next_tokens, strict=True)
            for candidate in top
        ]
        options.sort(key=lambda option: option[0], reverse=True)
        self.running = []
        for rank, option in enumerate(options):
            if len(self.running) == self._width:
                break
            beam = self._extend(*option)
            if not beam.finish:
                self.running.append(beam)
            elif rank < self._width:
                self.finished.append(beam)
        self.finished = sorted(self.finished, key=self._score, reverse=True)[: self._width]
        is_full = len(self.finished) == self._width
        if is_full and all(self._score(b) <= self._score(self.finished[-1]) for b in self.running):
            self.running = []

    def _score(self, beam: Beam) -> float:
        return float(beam.logprob / len(beam.positions) ** self._length_penalty)

    def _extend(self, logprob: float, beam: Beam, token: Candidate, top: list[Candidate]) -> Beam:
        sampling = self._sampling
        finish = self._ends.get(token.token)
        if token.special and (name := token.piece.decode(errors="replace")) in sampling.stop:
            finish = finish or Finish("stop", name)
        hidden = (finish and not sampling.include_stop_str_in_output) or (
            token.special and sampling.skip_special_tokens
        )
        if not finish and len(beam.positions) + 1 == self._max_tokens:
            finish = Finish("length")
        pending = beam.partial + (b"" if hidden else token.piece)
        new_text, used = codecs.utf_8_decode(pending, "replace", bool(finish))
        text = beam.text + new_text
        found = [
            (at + len(stop), at, stop)
            for stop in sampling.stop
            if (at := text.find(stop, max(0, len(beam.text) - len(stop) + 1))) >= 0
        ]
        if found:
            end, start, stop = min(found)
            text = text[: end if sampling.include_stop_str_in_output else start]
            finish = Finish("stop", stop)
        position = Position(token, top[: sampling.logprobs or 0], len(new_text))
        return Beam((*beam.positions, position), logprob, text, pending[used:], finish)
