"""The text of one answer, and the decision that it is finished."""

from engine_worker.text.codec import Codec
from engine_worker.text.detokenizer import Detokenizer
from engine_worker.text.repetition import RepetitionDetector
from engine_worker.text.stops import StopMatcher
from shared.outputs import Finish
from shared.wire import Plan


class Transcript:
    def __init__(self, plan: Plan, codec: Codec, eos_token_ids: frozenset[int]) -> None:
        self.finish: Finish | None = None
        self.last_length = 0  # of the last token's text, before any was held back or cut
        self._sampling = sampling = plan.sampling
        self._budget = plan.max_tokens
        self.count = 0
        self._special_ids = codec.special_ids
        self._after_special = False
        decode = codec.decode if sampling.skip_special_tokens else codec.spell
        self._detokenizer = Detokenizer(decode, plan.prompt_ids, codec.fixed_text)
        rule = sampling.repetition_detection
        self._repetition = RepetitionDetector(rule) if rule else None
        self._stops = (
            StopMatcher(sampling.stop, sampling.include_stop_str_in_output)
            if sampling.stop
            else None
        )
        # A stop string that is a special token would never be seen in text that skips those.
        self._stop_tokens = {
            codec.special_tokens[stop]: Finish("stop", stop)
            for stop in sampling.stop
            if stop in codec.special_tokens
        }
        self._stop_tokens |= {token: Finish("stop", token) for token in sampling.stop_token_ids}
        if not sampling.ignore_eos:
            self._stop_tokens |= dict.fromkeys(eos_token_ids, Finish("stop"))

    def push(self, token: int) -> str:
        """The text that may be sent now."""
        self.count += 1
        may_stop = self.count > self._sampling.min_tokens
        self.finish = self._stop_tokens.get(token)
        if self.finish and not may_stop and isinstance(self.finish.stop_reason, str):
            self.finish = None
        hidden = self.finish and not self._sampling.include_stop_str_in_output
        text = "" if hidden else self._text_of(token)
        if self.count == self._budget and not self.finish:
            self.finish = Finish("length")
        if self._repetition and self._repetition.push(token) and may_stop and not self.finish:
            self.finish = Finish("repetition", "repetition_detected")
        if self.finish:
            text += self._detokenizer.flush()
            if (
                not hidden
                and self._sampling.skip_special_tokens
                and self.finish.reason == "stop"
                and isinstance(self.finish.stop_reason, str)
            ):
                text += self.finish.stop_reason
        self.last_length = len(text)
        if self._stops is None:
            return text
        text = self._stops.push(text, may_stop)
        if self._stops.matched is not None:
            self.finish = Finish("stop", self._stops.matched)
        elif self.finish:
            text += self._stops.flush()
        return text

    def _text_of(self, token: int) -> str:
        text = self._detokenizer.push(token)
        if not self._sampling.spaces_between_special_tokens:
            is_special = token in self._special_ids
            if is_special and self._after_special:
                text = text.removeprefix(" ")
            self._after_special = is_special
        return text
