"""One attempt at a job: makes its outputs out of what the engine samples."""

from abc import ABC, abstractmethod

from engine_worker.engines.protocol import Engine, Sampled, Scores
from engine_worker.processing.logprobs import position, prompt_positions
from engine_worker.processing.parsing.answer import answer_parser
from engine_worker.processing.text.output_processor import OutputProcessor
from engine_worker.processing.thinking import THINK_TAGS, ThinkingBudget
from shared.errors import ErrorCode, Failure
from shared.outputs import Finish, Output
from shared.wire import PreparedRequest, Run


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
        self._thinking = _thinking_budget(run.prepared, engine)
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
            if self._thinking and (closing_ids := self._thinking.closing_ids()):
                return self._close_reasoning(closing_ids, output)
            self._read(token, output)
            if sampled.scores:
                self._score(sampled.scores[place], output)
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

    def _close_reasoning(self, closing_ids: list[int], output: Output) -> Output:
        """The engine has gone on with other tokens, so this attempt ends with these."""
        for token in closing_ids:
            if not output.finish:
                self._read(token, output)
                self._score(Scores([token, token], [0.0, 0.0], 1), output)
        output.is_preempted = not output.finish
        return output

    def _score(self, scores: Scores, output: Output) -> None:
        if (count := self._prepared.sampling.logprobs) is not None:
            scored = position(scores, count, self._processor.last_length, self._tokenizer)
            output.logprobs = [*(output.logprobs or ()), scored]

    def _read(self, token: int, output: Output) -> None:
        output.token_ids.append(token)
        if self._thinking:
            self._thinking.push(token)
        text = self._processor.push(token)
        output.finish = self._processor.stops.finish
        if self._parser is None:
            output.text += text
        else:
            self._parser.read(text, token, output)


def _thinking_budget(prepared: PreparedRequest, engine: Engine) -> ThinkingBudget | None:
    if (tokens := prepared.sampling.thinking_token_budget) is None:
        return None
    format_of = getattr(engine, "reasoning_format", None)
    form = format_of(prepared) if format_of else THINK_TAGS
    return ThinkingBudget(tokens, form, prepared.prompt_ids, engine.tokenizer) if form else None
