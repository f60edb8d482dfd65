"""The text of one answer, and the decision that it is finished."""

from engine_worker.processing.text.detokenizer import Detokenizer
from engine_worker.processing.text.tokenizer import Tokenizer
from shared.outputs import Finish
from shared.sampling import Repetition
from shared.stops import StopChecker, stop_tokens
from shared.wire import PreparedRequest


class RepetitionDetector:
    def __init__(self, rule: Repetition) -> None:
        self._repeats = rule.min_count - 1
        self._tokens: list[int] = []
        # For each size of pattern, how many tokens in a row have equalled the one so far back.
        self._runs = dict.fromkeys(range(rule.min_pattern_size or 1, rule.max_pattern_size + 1), 0)

    def push(self, token: int) -> bool:
        tokens, runs = self._tokens, self._runs
        for size, run in runs.items():
            runs[size] = run + 1 if size <= len(tokens) and tokens[-size] == token else 0
        tokens.append(token)
        return any(run >= size * self._repeats for size, run in runs.items())


class OutputProcessor:
    def __init__(
        self, prepared: PreparedRequest, tokenizer: Tokenizer, eos_token_ids: frozenset[int]
    ) -> None:
        self.last_length = 0  # of the last token's text, before any was held back or cut
        self._sampling = sampling = prepared.sampling
        self.stops = StopChecker(sampling, prepared.max_tokens)
        self._special_ids = tokenizer.special_ids
        self._after_special = False
        decode = tokenizer.decode if sampling.skip_special_tokens else tokenizer.decode_with_special
        self._detokenizer = Detokenizer(decode, prepared.prompt_ids, tokenizer.fixed_text)
        rule = sampling.repetition_detection
        self._repetition = RepetitionDetector(rule) if rule else None
        self._stop_tokens = stop_tokens(sampling, eos_token_ids, tokenizer.special_tokens)

    def push(self, token: int) -> str:
        """The text that may be sent now."""
        stops = self.stops
        text = self._text_of(token) if stops.check_token(self._stop_tokens.get(token)) else ""
        if (
            self._repetition
            and self._repetition.push(token)
            and stops.may_stop
            and not stops.finish
        ):
            stops.finish = Finish("repetition", "repetition_detected")
        if stops.finish:
            text += self._detokenizer.flush() + stops.skipped_stop_text()
        self.last_length = len(text)
        return stops.check_text(text)

    def _text_of(self, token: int) -> str:
        text = self._detokenizer.push(token)
        if not self._sampling.spaces_between_special_tokens:
            is_special = token in self._special_ids
            if is_special and self._after_special:
                text = text.removeprefix(" ")
            self._after_special = is_special
        return text
