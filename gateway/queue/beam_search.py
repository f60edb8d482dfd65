"""Beam search, as rounds of one-token jobs. Each continues a beam as a resumed job would."""

from msgspec.structs import replace

from gateway.queue.beams import Beam, Beams
from gateway.queue.dispatcher import Dispatcher
from gateway.queue.events import Delta
from gateway.queue.generation import Generation
from gateway.queue.job import Job
from gateway.queue.tenant import Claim
from shared.outputs import Candidate, Output
from shared.prompts import Prompt
from shared.sampling import Sampling

# The options that would change the model's own probabilities, by which beams are ranked.
NOT_WITH_BEAMS = (
    *("temperature", "top_p", "top_k", "min_p", "min_tokens", "logit_bias", "allowed_token_ids"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "bad_words", "grammar"),
    *("repetition_detection", "vllm_xargs"),
)


class BeamSearch(Generation):
    arrives_at_once = True
    _prepare_only = True

    def __init__(
        self,
        dispatcher: Dispatcher,
        claim: Claim,
        prompts: list[Prompt],
        sampling: Sampling,
        n: int,
        width: int,
        length_penalty: float,
    ) -> None:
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
        super().__init__(dispatcher, claim, prompts, probe, jobs_per_prompt=1, streamed=False)
        self.choices_per_prompt = n
        self._asked = sampling
        self._width = width
        self._length_penalty = length_penalty
        self._eos_token_ids = dispatcher.require_engine().eos_token_ids

    async def read_to_end(self) -> list[Delta]:
        while (deltas := await self._search()) is None:
            pass
        return deltas

    async def _search(self) -> list[Delta] | None:
        """None if the weights changed on the way, as scores of two models cannot be compared."""
        budgets = [plan.max_tokens for _, plan in sorted(self._plans.items())]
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
                plan=replace(self._plans[place], max_tokens=len(beam.positions) + 1, parsing=None),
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
