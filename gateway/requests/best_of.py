"""`best_of`: sample more answers than are wanted, and keep the likeliest."""

from msgspec.structs import replace

from gateway.requests.generation import Generation, ValidRequest, answer_tokens
from gateway.scheduler.events import Delta
from shared.outputs import Output


class BestOf(Generation):
    is_buffered = True

    def __init__(self, request: ValidRequest, n: int, best_of: int) -> None:
        scored = replace(request.sampling, logprobs=request.sampling.logprobs or 0)
        super().__init__(request._replace(sampling=scored), jobs_per_prompt=best_of)
        self.choices_per_prompt = n
        self._kept: list[Output] = []

    async def read_to_end(self) -> list[Delta]:
        outputs = [delta.output for delta in await super().read_to_end()]
        for start in range(0, len(outputs), self._per_prompt):
            rivals = sorted(outputs[start : start + self._per_prompt], key=_logprob, reverse=True)
            self._kept += rivals[: self.choices_per_prompt]
        return [Delta(index, output) for index, output in enumerate(self._kept)]

    def _answer_tokens(self) -> tuple[int, int]:
        if self._kept:
            return answer_tokens(self._kept, self.choices_per_prompt)
        cached, generated = super()._answer_tokens()
        return cached, generated * self.choices_per_prompt // self._per_prompt


def _logprob(output: Output) -> float:
    return sum(place.chosen.logprob or 0 for place in output.logprobs or ())
