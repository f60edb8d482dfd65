"""`best_of`: sample more answers than are wanted, and keep the likeliest."""

from msgspec.structs import replace

from gateway.queue.dispatcher import Dispatcher
from gateway.queue.events import Delta
from gateway.queue.generation import Generation
from gateway.queue.tenant import Claim
from shared.outputs import Output
from shared.prompts import Prompt
from shared.sampling import Sampling


class BestOf(Generation):
    arrives_at_once = True

    def __init__(
        self,
        dispatcher: Dispatcher,
        claim: Claim,
        prompts: list[Prompt],
        sampling: Sampling,
        n: int,
        best_of: int,
    ) -> None:
        scored = replace(sampling, logprobs=sampling.logprobs or 0)
        super().__init__(
            dispatcher, claim, prompts, scored, jobs_per_prompt=best_of, streamed=False
        )
        self.choices_per_prompt = n

    async def read_to_end(self) -> list[Delta]:
        outputs = [delta.output for delta in await super().read_to_end()]
        kept = []
        for start in range(0, len(outputs), self._per_prompt):
            rivals = sorted(outputs[start : start + self._per_prompt], key=_logprob, reverse=True)
            kept += rivals[: self.choices_per_prompt]
        return [Delta(index, output) for index, output in enumerate(kept)]


def _logprob(output: Output) -> float:
    return sum(place.chosen.logprob or 0 for place in output.logprobs or ())
