"""One attempt at a job: turns its tokens into text, and decides when it is finished."""

from engine_worker.engines.protocol import Engine, Sampled
from engine_worker.text.detokenizer import Detokenizer
from engine_worker.text.stops import StopMatcher
from shared.errors import ErrorCode, Failure
from shared.wire import Finish, Output, Run


class Sequence:
    def __init__(self, run: Run, engine: Engine) -> None:
        sampling = run.plan.sampling
        self._job = run.job
        self._attempt = run.attempt
        self._budget = run.plan.max_tokens
        self._stop_tokens = {token: Finish("stop", token) for token in sampling.stop_token_ids}
        if not sampling.ignore_eos:
            self._stop_tokens |= dict.fromkeys(engine.eos_token_ids, Finish("stop"))
        self._detokenizer = Detokenizer(engine.codec.decode, run.plan.prompt_ids)
        self._stops = StopMatcher(sampling.stop) if sampling.stop else None
        self._finish: Finish | None = None
        # Text depends on the tokens alone, so this repeats exactly what the client was sent.
        for token in run.delivered_ids:
            self._read(token)

    def advance(self, sampled: Sampled) -> Output:
        text = ""
        for count, token in enumerate(sampled.token_ids, 1):
            text += self._read(token)
            if self._finish:
                kept = sampled.token_ids[:count]
                return Output(self._job, self._attempt, kept, text, self._finish)
        output = Output(self._job, self._attempt, sampled.token_ids, text)
        if sampled.ended:
            message = f"The engine ended the answer early ({sampled.ended})."
            output.failure = Failure(ErrorCode.ENGINE_ERROR, message)
        return output

    def _read(self, token: int) -> str:
        self._budget -= 1
        self._finish = self._stop_tokens.get(token)
        text = "" if self._finish else self._detokenizer.push(token)
        if self._budget == 0 and not self._finish:
            self._finish = Finish("length")
        if self._finish:
            text += self._detokenizer.flush()
        if self._stops is None:
            return text
        text = self._stops.push(text)
        if self._stops.matched is not None:
            self._finish = Finish("stop", self._stops.matched)
        elif self._finish:
            text += self._stops.flush()
        return text
