"""Beam search, as rounds of one-token jobs. Each continues a beam as a resumed job would."""

import codecs
import copy
from dataclasses import dataclass

from msgspec.structs import replace

from gateway.requests.generation import Generation, ValidRequest, answer_tokens
from gateway.scheduler.events import Delta
from gateway.scheduler.job import Job
from shared.outputs import Candidate, Output, Position
from shared.sampling import Sampling
from shared.stops import StopChecker, stop_tokens

# The options that would change the model's own probabilities, by which beams are ranked.
NOT_WITH_BEAMS = (
    *("temperature", "top_p", "top_k", "min_p", "min_tokens", "logit_bias", "allowed_token_ids"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "bad_words", "grammar"),
    *("repetition_detection", "vllm_xargs", "thinking_token_budget"),
)


@dataclass(frozen=True, slots=True)
class Beam:
    stops: StopChecker
    positions: tuple[Position, ...] = ()
    logprob: float = 0.0
    text: str = ""
    partial: bytes = b""  # the start of a character

    @property
    def token_ids(self) -> list[int]:
        return [place.chosen.token for place in self.positions]

    def output(self) -> Output:
        return Output(
            0, 0, self.token_ids, self.text, self.stops.finish, logprobs=list(self.positions)
        )


class Beams:
    """The search for one prompt. Its rules are those of transformers' `generate`."""

    def __init__(
        self,
        width: int,
        length_penalty: float,
        sampling: Sampling,
        max_tokens: int,
        eos_token_ids: frozenset[int],
    ) -> None:
        self.running = [Beam(StopChecker(sampling, max_tokens))]
        self.finished: list[Beam] = []  # the best first
        self._width = width
        self._length_penalty = length_penalty
        self._sampling = sampling
        self._eos_token_ids = eos_token_ids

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
            if not beam.stops.finish:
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
        sampling, stops = self._sampling, copy.copy(beam.stops)
        special = {token.piece.decode(errors="replace"): token.token} if token.special else {}
        stop = stop_tokens(sampling, self._eos_token_ids, special).get(token.token)
        is_shown = stops.check_token(stop) and not (token.special and sampling.skip_special_tokens)
        pending = beam.partial + (token.piece if is_shown else b"")
        text, used = codecs.utf_8_decode(pending, "replace", bool(stops.finish))
        text += stops.skipped_stop_text()
        position = Position(token, top[: sampling.logprobs or 0], len(text))
        text = beam.text + stops.check_text(text)
        return Beam(stops, (*beam.positions, position), logprob, text, pending[used:])


class BeamSearch(Generation):
    is_buffered = True
    _prepare_only = True

    def __init__(self, request: ValidRequest, n: int, width: int, length_penalty: float) -> None:
        sampling = request.sampling
        # Twice the width, so that enough beams go on even if as many end.
        top = max(2 * width, sampling.logprobs or 0)
        probe = replace(
            sampling,
            temperature=0,
            logprobs=top,
            seed=None,
            stop=[],
            stop_token_ids=[],
            ignore_eos=True,
        )
        super().__init__(request._replace(sampling=probe))
        self.choices_per_prompt = n
        self._asked = sampling
        self._width = width
        self._length_penalty = length_penalty
        self._eos_token_ids = request.dispatcher.require_engine().eos_token_ids
        self._kept: list[Output] = []

    async def read_to_end(self) -> list[Delta]:
        while (deltas := await self._search()) is None:
            pass
        self._kept = [delta.output for delta in deltas]
        return deltas

    def _answer_tokens(self) -> tuple[int, int]:
        if self._kept:
            return answer_tokens(self._kept, self.choices_per_prompt)
        return 0, super()._answer_tokens()[1] * self.choices_per_prompt // self._width

    async def _search(self) -> list[Delta] | None:
        """None if the weights changed on the way, as scores of two models cannot be compared."""
        budgets = [prepared.max_tokens for _, prepared in sorted(self.prepared.items())]
        searches = [
            Beams(self._width, self._length_penalty, self._asked, budget, self._eos_token_ids)
            for budget in budgets
        ]
        firsts: list[Output] = []
        epochs: set[str | None] = set()
        while steps := [(place, b) for place, s in enumerate(searches) for b in s.running]:
            outputs = await self._step(steps)
            epochs.update(job.weights_epoch for job in self._jobs)
            if len(epochs) > 1:
                return None
            firsts = firsts or outputs
            results = iter(outputs)
            for search in searches:
                if search.running:
                    search.advance([_likeliest(next(results)) for _ in search.running])
        best = [
            replace(
                beam.output(),
                prompt_logprobs=first.prompt_logprobs,
                cached_tokens=first.cached_tokens,
            )
            for search, first in zip(searches, firsts, strict=True)
            for beam in search.finished[: self.choices_per_prompt]
        ]
        return [Delta(index, output) for index, output in enumerate(best)]

    async def _step(self, steps: list[tuple[int, Beam]]) -> list[Output]:
        self._jobs = [
            Job(
                self._sources[place],
                self._inbox.put,
                index,
                prepared=replace(
                    self.prepared[place], max_tokens=len(beam.positions) + 1, parsing=None
                ),
                delivered_ids=beam.token_ids,
            )
            for index, (place, beam) in enumerate(steps)
        ]
        self._unfinished = len(self._jobs)
        self._dispatcher.enqueue(self._jobs)
        return [delta.output for delta in await super().read_to_end()]


def _likeliest(output: Output) -> list[Candidate]:
    assert output.logprobs
    return output.logprobs[0].top
