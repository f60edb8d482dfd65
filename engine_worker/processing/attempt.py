"""One attempt at a job: makes its outputs out of what the engine samples."""

from abc import ABC, abstractmethod

from engine_worker.engines.protocol import Engine, Sampled
from engine_worker.processing.logprobs import position, prompt_positions
from engine_worker.processing.parsing.answer import answer_parser
from engine_worker.processing.text.output_processor import OutputProcessor
from shared.errors import ErrorCode, Failure
from shared.outputs import Finish, Output
from shared.wire import Run


class Attempt(ABC):
    def __init__(self, run: Run) -> None:
        self.job = run.job
        self.attempt = run.attempt
        self.request_id = run.request_id
        self.adapter_key = run.prepared.sampling.adapter_key
        self._prepared = run.prepared

    @abstractmethod
    def advance(self, sampled: Sampled) -> Output: ...


class GenerationAttempt(Attempt):
    def __init__(self, run: Run, engine: Engine) -> None:
        super().__init__(run)
        self._tokenizer = engine.tokenizer
        self._processor = OutputProcessor(
            run.prepared, engine.tokenizer, engine.capabilities.eos_token_ids
        )
        self._parser = answer_parser(run.prepared, engine.parser(run.prepared))
        self._is_first = not run.delivered_ids
        # Text depends on the tokens alone, so this repeats exactly what the client was sent.
        for token in run.delivered_ids:
            self._read(token, Output(self.job, self.attempt, [], ""))

    def advance(self, sampled: Sampled) -> Output:
        output = Output(self.job, self.attempt, [], "")
        output.slow_grammar_seconds = sampled.slow_grammar_seconds
        if self._is_first:
            self._open(sampled, output)
        for place, token in enumerate(sampled.token_ids):
            if output.finish:
                break
            self._read(token, output)
            if sampled.scores and (count := self._prepared.sampling.logprobs) is not None:
                length = self._processor.last_length
                scored = position(sampled.scores[place], count, length, self._tokenizer)
                output.logprobs = [*(output.logprobs or ()), scored]
        if sampled.ended and not output.finish:
            message = f"The engine ended the answer early ({sampled.ended})."
            output.failure = Failure(ErrorCode.ENGINE_ERROR, message)
        return output

    def _open(self, sampled: Sampled, output: Output) -> None:
        self._is_first = False
        output.cached_tokens = sampled.cached_tokens
        if self._prepared.sampling.prompt_logprobs is not None:
            scores = sampled.prompt_scores or []
            output.prompt_logprobs = prompt_positions(self._prepared, scores, self._tokenizer)
        # An engine cannot prefill without sampling a token, so that token is dropped.
        if self._prepared.max_tokens == 0 and sampled.token_ids:
            output.finish = Finish("length")

    def _read(self, token: int, output: Output) -> None:
        output.token_ids.append(token)
        text = self._processor.push(token)
        output.finish = self._processor.stops.finish
        if self._parser is None:
            output.text += text
        else:
            self._parser.read(text, token, output)
